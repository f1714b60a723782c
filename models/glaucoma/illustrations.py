"""The report illustrations for one eye."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np

from ophtha_daemon.models.cases import ImageInput, Pixels
from ophtha_daemon.models.errors import UnreadableImageError
from ophtha_daemon.models.findings import DiscMeasurements, Finding, Modality
from ophtha_daemon.models.glaucoma.views import Preview, extract_central_scan, open_volume
from ophtha_daemon.models.imaging.disc import Disc, crop_disc, find_disc
from ophtha_daemon.models.imaging.field_of_view import FieldOfView, find_field_of_view, resize_image
from ophtha_daemon.models.tasks import Illustration

_WIDTH = 768
_DISC_WIDTH = 384
_CROP_FRACTIONS = (1 / 4, 1 / 3, 1 / 2, 1)
"""Of the field's diameter. With few steps, both eyes usually have one magnification."""
_CROP_MARGIN = 1.3
_DISC_COLOUR, _CUP_COLOUR = (0, 235, 255), (10, 30, 190)
_FRACTION_BITS = 4


def render_illustrations(
    images: Sequence[ImageInput], finding: Finding, previews: Sequence[Preview | None]
) -> list[Illustration]:
    """Render a photograph, its disc, a central B-scan and, for comparison, a second photograph's disc."""
    measured = {item.image_index: item for item in finding.measurements}
    flagged = [flag.image_index for flag in finding.flagged]
    order = dict.fromkeys([*list(measured)[:1], *flagged, *finding.used, *finding.rejected])

    def render_image(index: int) -> list[Illustration]:
        arguments = index, images[index], previews[index], index in finding.used
        if images[index].modality is Modality.OCT:
            return _render_volume(*arguments)
        return _render_photograph(*arguments, measured.get(index))

    def iter_illustrations(modality: Modality) -> Iterator[list[Illustration]]:
        for index in order:
            if images[index].modality is modality:
                with suppress(UnreadableImageError):
                    if drawn := render_image(index):
                        yield drawn

    photographs, volumes = iter_illustrations(Modality.FUNDUS), iter_illustrations(Modality.OCT)
    return [*next(photographs, []), *next(volumes, []), *next(photographs, [])[-1:]]


def _render_volume(
    index: int, image: ImageInput, preview: Preview | None, is_used: bool
) -> list[Illustration]:
    scan = preview if isinstance(preview, np.ndarray) else extract_central_scan(open_volume(image))
    if not scan.size:
        return []
    # B-scan pixels are not square; viewers display them at about this aspect ratio.
    pixels = _to_rgb(resize_image(scan, _WIDTH * 2 // 3, _WIDTH))
    return [Illustration(index, "Central B-scan" if is_used else "B-scan, not used", pixels)]


def _render_photograph(
    index: int, image: ImageInput, preview: Preview | None, is_used: bool, measured: DiscMeasurements | None
) -> list[Illustration]:
    if is_used and preview is None and (field := find_field_of_view(image.load())):
        preview = field, find_disc(field)
    if is_used and isinstance(preview, tuple):
        return [
            Illustration(index, "Fundus photograph", resize_image(preview[0].pixels, _WIDTH, _WIDTH)),
            _render_outlines(*preview, measured)
            if measured
            else Illustration(index, "Optic disc", crop_disc(*preview, _DISC_WIDTH)),
        ]
    pixels = image.load()
    if not pixels.size or pixels.shape[2:] not in ((), (3,)):
        return []
    rows, columns = (max(1, length * _WIDTH // max(*pixels.shape[:2], _WIDTH)) for length in pixels.shape[:2])
    return [Illustration(index, "Photograph, not used", _to_rgb(resize_image(pixels, rows, columns)))]


def _render_outlines(field: FieldOfView, disc: Disc, measured: DiscMeasurements) -> Illustration:
    """Centre the crop on the measured outline, which may differ from the position of `disc`."""
    source_scale = field.diameter / field.size
    margin, cup = (
        (np.array(outline) - field.corner) / source_scale
        for outline in (measured.disc_outline, measured.cup_outline)
    )
    required = _CROP_MARGIN * np.ptp(margin, axis=0).max() / field.size
    fraction = next((fraction for fraction in _CROP_FRACTIONS if fraction >= required), 1)
    side_length = round(fraction * field.size)
    corner = np.round((margin.min(axis=0) + margin.max(axis=0) - side_length) / 2)
    x, y = ((corner + side_length / 2) / field.size).tolist()
    pixels = crop_disc(field, replace(disc, x=x, y=y), _DISC_WIDTH, fraction)
    overlay, zoom = pixels.copy(), _DISC_WIDTH / side_length
    for outline, colour in ((margin, _DISC_COLOUR), (cup, _CUP_COLOUR)):
        # OpenCV's origin is the centre of the top-left pixel.
        points = np.round(((outline - corner) * zoom - 0.5) * 2**_FRACTION_BITS).astype(np.int32)
        cv2.polylines(overlay, [points], True, colour, 2, cv2.LINE_AA, _FRACTION_BITS)
    return Illustration(
        measured.image_index, "Optic disc (cyan) and cup (blue)", pixels, overlay, source_scale / zoom
    )


def _to_rgb(image: Pixels) -> Pixels:
    return image if image.ndim == 3 else np.dstack([image] * 3)
