"""SR content items for image coordinates, disc measurements and prior visits."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code

from ophtha_daemon.core.results import ImageReference, Prior
from ophtha_daemon.dicom.header import get_number
from ophtha_daemon.models.findings import DiscMeasurements, Outline, Task
from ophtha_daemon.reports import codes, messages
from ophtha_daemon.reports import content_items as items
from ophtha_daemon.reports.content_items import MODIFIER
from ophtha_daemon.reports.referenced_images import ReportEvidence
from ophtha_daemon.reports.references import InstanceReference


@dataclass(frozen=True)
class AnnotatedImage:
    """The image or frame to which all coordinates of one measurement group refer."""

    instance: InstanceReference
    reference: ImageReference
    size: tuple[float, float]
    """(columns, rows); infinite if the header lacks them."""

    @classmethod
    def from_reference(cls, evidence: ReportEvidence, reference: ImageReference) -> AnnotatedImage:
        columns, rows = (
            get_number(evidence.get_header(reference), name) or np.inf for name in ("Columns", "Rows")
        )
        return cls(evidence.instances[reference.sop_instance_uid], reference, (columns, rows))

    def build_label_position(self, top: float) -> Dataset:
        """Mark a point on the image's left edge at `top`, a fraction of its height."""
        rows = self.size[1] if np.isfinite(self.size[1]) else 0
        return self._build_coordinates(codes.LABEL_POSITION, "POINT", ((0, top * rows),))

    def build_outline(self, name: Code, outline: Outline) -> Dataset:
        """A POLYLINE is closed by repeating its first vertex, and must lie within the image."""
        return self._build_coordinates(
            name, "POLYLINE", np.clip([*outline, outline[0]], 0, self.size).tolist()
        )

    def _build_coordinates(self, name: Code, graphic_type: str, points: Outline) -> Dataset:
        return items.build_coordinates(
            name, graphic_type, points, self.instance.to_dataset(), self.reference.frame
        )


def iter_disc_items(disc: DiscMeasurements, image: AnnotatedImage | None) -> Iterator[Dataset]:
    """Yield the NUM items of `disc`, with its outlines if `image` is its photograph."""
    named = (codes.DISC_OUTLINE, disc.disc_outline), (codes.CUP_OUTLINE, disc.cup_outline)
    outlines = [image.build_outline(*entry) for entry in named] if image else []
    yield items.set_children(items.build_number(codes.VCDR, disc.vcdr.value, codes.RATIO), outlines)
    for name, limit in ((codes.VCDR_LOW, disc.vcdr.low), (codes.VCDR_HIGH, disc.vcdr.high)):
        if limit is not None:
            yield items.build_number(name, limit, codes.RATIO)
    # OHIF draws only the first SCOORD of a NUM item, so the cup is first here.
    yield items.set_children(
        items.build_number(codes.AREA_RATIO, disc.area_ratio, codes.RATIO), outlines[::-1]
    )
    yield items.build_number(codes.RIM_RATIO, disc.rim_ratio, codes.RATIO)
    yield items.build_number(codes.RIM_CLOCK_HOUR, disc.rim_clock_hour, codes.CLOCK_HOUR)
    if disc.rim_width_mm is not None:
        width = items.build_number(codes.RIM_WIDTH, 1000 * disc.rim_width_mm, codes.MICROMETRES)
        yield items.set_children(width, [items.build_code(codes.DERIVATION, codes.MINIMUM, MODIFIER)])
    if disc.disc_diameter_mm is not None:
        diameter = items.build_number(codes.DIAMETER, disc.disc_diameter_mm, codes.MILLIMETRES)
        yield items.set_children(
            diameter, [items.build_code(codes.FINDING_SITE, codes.OPTIC_NERVE_HEAD, MODIFIER)]
        )


def build_region_area(outline: Outline, image: AnnotatedImage) -> Dataset:
    x, y = np.transpose(outline)
    area = items.build_number(codes.AREA, abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2, codes.PIXELS)
    return items.set_children(area, [image.build_outline(codes.IMAGE_REGION, outline)])


def build_prior(task: Task, prior: Prior) -> Dataset:
    """The concepts differ from the current visit's, so that a search by code cannot return an old value."""
    children = [
        items.build_date(codes.STUDY_DATE, prior.date),
        items.build_code(codes.PREVIOUS_FINDING, codes.build_prior_outcome_code(prior.outcome)),
    ]
    if prior.is_signed:
        children.append(items.build_code(codes.PRIOR_SIGNED, codes.SIGN_OFF))
    if task is Task.FK:
        children.append(items.build_number(codes.PRIOR_FLAGGED, prior.flagged_count, codes.FRAMES))
    if prior.vcdr:
        children.append(items.build_number(codes.PRIOR_VCDR, prior.vcdr.value, codes.RATIO))
    if prior.vcdr_change is not None:
        children.append(items.build_number(codes.VCDR_CHANGE, prior.vcdr_change, codes.RATIO))
        children.append(
            items.build_code(codes.COMPARISON, codes.CHANGED if prior.is_changed else codes.NOT_CHANGED)
        )
    elif prior.incomparable_reason:
        children.append(items.build_code(codes.COMPARISON, codes.NOT_COMPARABLE))
        children.append(
            items.build_text(codes.INCOMPARABLE_REASON, messages.format_sentence(prior.incomparable_reason))
        )
    return items.build_container(codes.PREVIOUS_FINDINGS, children)
