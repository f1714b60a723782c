"""Agreement of the reported disc measurements with graders' masks and vCDR values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from skimage.draw import polygon

from ophtha_daemon.models.cases import Case, ImageInput, Pixels
from ophtha_daemon.models.evaluation import intervals
from ophtha_daemon.models.evaluation.intervals import Floats
from ophtha_daemon.models.evaluation.results import Estimate
from ophtha_daemon.models.findings import DiscMeasurements, Modality, Outline
from ophtha_daemon.models.glaucoma.disc_geometry import measure_shape, trace_outline
from ophtha_daemon.models.glaucoma.measurement_fitting import VcdrSample, group_by_eye
from ophtha_daemon.models.tasks import ScoredCase

_MIN_VARIANCE = 1e-9


@dataclass(frozen=True)
class PhotographComparison:
    case: Case
    image: ImageInput
    measurements: DiscMeasurements | None
    """None if the photograph was rejected or its outline was implausible."""
    reference_vcdr: float | None
    """The grader's value or, without one, that of the mask."""
    dice: dict[str, float] = field(default_factory=dict)
    """For `disc` and `cup`, where the mask has them; 0 without `measurements`."""


def compare_photographs(eye: ScoredCase) -> list[PhotographComparison]:
    """Return one item per photograph of `eye`, measured or not. Each mask is decoded once."""
    by_index = {item.image_index: item for item in eye.finding.measurements}
    comparisons = []
    for index, image in enumerate(eye.case.images):
        if image.modality is Modality.FUNDUS:
            measurements, dice = by_index.get(index), {}
            mask = image.load_mask() if image.load_mask else None
            reference = get_reference_vcdr(image, mask)
            if mask is not None:
                outlines = (measurements.disc_outline, measurements.cup_outline) if measurements else ((), ())
                regions = zip(("disc", "cup"), (mask > 0, mask > 1), outlines, strict=True)
                dice = {
                    name: _compute_dice(region, outline) for name, region, outline in regions if region.any()
                }
            comparisons.append(PhotographComparison(eye.case, image, measurements, reference, dice))
    return comparisons


def get_reference_vcdr(image: ImageInput, mask: Pixels | None) -> float | None:
    """Return the grader's vCDR, or else that of `mask`. Some graders draw no cup, which gives no value."""
    if image.vcdr is not None or mask is None:
        return image.vcdr
    disc, cup = (trace_outline((mask > level) - np.float32(0.5)) for level in (0, 1))
    return None if disc is None or cup is None else measure_shape(disc, cup).vcdr


def list_vcdr_samples(comparisons: Iterable[PhotographComparison]) -> list[VcdrSample]:
    """Return the measured photographs. The values include the `vcdr_offset` of the findings."""
    return [
        VcdrSample(item.case, item.image, item.measurements.vcdr.value, item.reference_vcdr)
        for item in comparisons
        if item.measurements
    ]


def compute_measurement_metrics(eyes: Sequence[list[PhotographComparison]], seed: int) -> dict[str, Estimate]:
    """`eyes` has one list per eye. A metric for which the data has no reference is omitted."""

    def estimate_mean(pairs: Sequence[tuple[Case, float]]) -> Estimate:
        statistic = intervals.build_mean([value for _, value in pairs])
        return intervals.compute_bootstrap(statistic, [case.patient_key for case, _ in pairs], seed)

    def estimate_share(pairs: Sequence[tuple[Case, bool]]) -> Estimate:
        return intervals.estimate_proportion(
            [hit for _, hit in pairs], [c.patient_key for c, _ in pairs], seed
        )

    photographs = [item for eye in eyes for item in eye]
    metrics = {"measured": estimate_share([(e[0].case, any(i.measurements for i in e)) for e in eyes if e])}
    for prefix, items in {"": photographs, "measured_": [i for i in photographs if i.measurements]}.items():
        for name in ("disc", "cup"):
            metrics[f"{prefix}{name}_dice"] = estimate_mean(
                [(i.case, i.dice[name]) for i in items if name in i.dice]
            )

    samples = list_vcdr_samples(photographs)
    errors = [(s.case, s.measured - s.reference) for s in samples if s.reference is not None]
    metrics["vcdr_correlation"] = _estimate_correlation([s for s in samples if s.reference is not None], seed)
    metrics["vcdr_bias"] = estimate_mean(errors)
    metrics["vcdr_mae"] = estimate_mean([(case, abs(error)) for case, error in errors])
    metrics["vcdr_interval_coverage"] = estimate_share(
        [
            (item.case, vcdr.low <= item.reference_vcdr <= vcdr.high)
            for item in photographs
            if item.measurements and item.reference_vcdr is not None
            for vcdr in [item.measurements.vcdr]
            if vcdr.low is not None and vcdr.high is not None
        ]
    )
    metrics["vcdr_within_eye_sd"] = _estimate_within_eye_deviation(samples, seed)
    return {name: estimate for name, estimate in metrics.items() if estimate.value is not None}


def _compute_dice(region: NDArray[np.bool_], outline: Outline) -> float:
    if not outline:
        return 0.0
    columns, rows = np.array(outline).T - 0.5  # `polygon` puts pixel centres at integers.
    inside = region[polygon(rows, columns, region.shape)]
    return float(2 * inside.sum() / (inside.size + region.sum()))


def _estimate_correlation(samples: Sequence[VcdrSample], seed: int) -> Estimate:
    """Pearson's r after subtracting each source's means, since graders' offsets differ between sources."""
    sources = np.array([sample.case.source for sample in samples], str)
    membership = sources[:, None] == np.unique(sources)
    measured = np.array([sample.measured for sample in samples], float)
    reference = np.array([sample.reference for sample in samples], float)

    def compute_correlation(weights: Floats) -> Floats:
        sizes = np.maximum(weights @ membership, 1)

        def compute_scatter(first: Floats, second: Floats) -> Floats:
            first_sums, second_sums = (weights @ (membership * x[:, None]) for x in (first, second))
            return np.asarray(weights @ (first * second) - (first_sums * second_sums / sizes).sum(axis=1))

        scatters = np.array([compute_scatter(values, values) for values in (measured, reference)])
        scale = np.where(scatters.min(axis=0) > _MIN_VARIANCE, np.sqrt(scatters.prod(axis=0)), np.nan)
        return np.clip(compute_scatter(measured, reference) / scale, -1, 1)

    return intervals.compute_bootstrap(compute_correlation, [s.case.patient_key for s in samples], seed)


def _estimate_within_eye_deviation(samples: Sequence[VcdrSample], seed: int) -> Estimate:
    groups = [group for group in group_by_eye(samples) if len(group) > 1]
    squares = np.array([len(group) * np.var([sample.measured for sample in group]) for group in groups])
    degrees = np.array([len(group) - 1 for group in groups])
    patients = [group[0].case.patient_key for group in groups]
    return intervals.compute_bootstrap(lambda w: np.sqrt(w @ squares / (w @ degrees)), patients, seed)
