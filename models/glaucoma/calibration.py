"""Calibrated probabilities and conformal ranges from evidence, fitted on held-out eyes.

Each combination of branches has its own fit, since a missing branch changes the scale of the evidence.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ophtha_daemon.models.findings import Modality, Outcome, Region
from ophtha_daemon.models.glaucoma.evidence import ALL_BRANCHES, fuse_evidence
from ophtha_daemon.models.glaucoma.labels import MIN_EYES_PER_CLASS, predict_stage_index
from ophtha_daemon.models.serialization import dump_dataclass, load_dataclass
from ophtha_daemon.models.tasks import Json

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_MAX_RANGE_FLOOR = 1 / 3
"""A grade with at least this probability is always in the range, whatever the calibration data."""


@dataclass(frozen=True)
class CalibrationSample:
    """Held-out eyes: the grades that their labels allow, their sources and their weights."""

    allowed: Mask
    sources: NDArray[np.str_]
    weights: Floats

    def select_rows(self, rows: Mask) -> Self:
        return type(self)(self.allowed[rows], self.sources[rows], self.weights[rows])


@dataclass(frozen=True)
class PlattScaling:
    """Platt scaling of two log-odds: glaucoma against none, and advanced against early."""

    disease: Sequence[float]
    stage: Sequence[float]
    """Each is a slope and an intercept."""
    range_floor: float = 0.0
    """The minimum probability of a grade in the range; 0 if there were too few calibration eyes."""

    def compute_probabilities(self, evidence: Floats) -> Floats:
        disease, stage = _compute_log_odds(evidence)
        diseased = _compute_sigmoid(self.disease[0] * disease + self.disease[1])
        if evidence.shape[-1] == 2:
            return np.stack([1 - diseased, diseased], -1)
        advanced = _compute_sigmoid(self.stage[0] * stage + self.stage[1])
        return np.stack([1 - diseased, diseased * (1 - advanced), diseased * advanced], -1)


@dataclass(frozen=True)
class Calibration:
    grades: tuple[Outcome, ...]
    branches: tuple[str, ...]
    branch_weights: dict[str, float] | None = field(metadata={"alias": "trust"})
    """The factor applied to each branch's evidence; None for the paper's fusion."""
    scales: dict[str, PlattScaling]
    """By `format_combination`."""
    coverage: float
    prior: Sequence[float]
    oct_region: Region
    transferable_modalities: tuple[Modality, ...] = ()
    """Those whose branches were calibrated on sources left out."""

    def to_json(self) -> Json:
        return dump_dataclass(self)

    @classmethod
    def from_json(cls, fields: Json) -> Self:
        return load_dataclass(cls, fields)

    def compute_probabilities(self, evidence: Mapping[str, Floats]) -> Floats:
        fused = fuse_evidence(evidence, self.branch_weights)
        return self.scales[format_combination(evidence)].compute_probabilities(fused)


def format_combination(branches: Iterable[str]) -> str:
    return "+".join(sorted(branches, key=ALL_BRANCHES.index))


def list_combinations(branches: Sequence[str]) -> list[tuple[str, ...]]:
    return [subset for size in range(len(branches)) for subset in combinations(branches, size + 1)]


def predict_grade_index(probabilities: Floats) -> NDArray[np.int64]:
    """Return 0 if glaucoma has a probability below 0.5, and otherwise the stage index."""
    return np.asarray((1 - probabilities[..., 0] >= 0.5) * predict_stage_index(probabilities), np.int64)


def compute_plausibility(probabilities: Floats) -> Floats:
    """Return, for each grade, the highest floor at which it is in the range.

    It is 1 at the predicted grade and non-increasing on both sides, so every range is contiguous.
    """
    from_mildest = np.maximum.accumulate(probabilities, -1)
    from_worst = np.maximum.accumulate(probabilities[..., ::-1], -1)[..., ::-1]
    offset = np.arange(probabilities.shape[-1]) - predict_grade_index(probabilities)[..., None]
    return np.select([offset < 0, offset > 0], [from_mildest, from_worst], 1.0)


def compute_conformal_floor(values: Floats, coverage: float, weights: Floats | None = None) -> float | None:
    """Return the bound that an exchangeable value reaches with probability `coverage`, if there is one."""
    if not (rank := math.floor((len(values) + 1) * (1 - coverage) + 1e-9)):
        return None
    return float(np.quantile(values, (rank - 0.5) / len(values), weights=weights, method="inverted_cdf"))


def fit_scaling(evidence: Floats, sample: CalibrationSample, coverage: float) -> PlattScaling:
    disease, stage = _compute_log_odds(evidence)
    allowed, sources = sample.allowed, sample.sources
    is_diseased = ~allowed[:, 0]
    is_staged = is_diseased & (allowed.sum(-1) == 1) & (allowed.shape[-1] == 3)
    stage_coefficients = _fit_platt(stage[is_staged], allowed[is_staged, -1], sample.weights[is_staged])
    scale = PlattScaling(_fit_platt(disease, is_diseased, sample.weights), stage_coefficients)
    if min(is_diseased.sum(), (~is_diseased).sum()) < MIN_EYES_PER_CLASS:
        return scale
    # Coverage must hold within each source, or a large, easy source would dominate the floor.
    plausibility = (compute_plausibility(scale.compute_probabilities(evidence)) * allowed).max(-1)
    groups = [np.ones(len(sources), bool), *(sources == source for source in np.unique(sources))]
    candidates = (
        compute_conformal_floor(plausibility[rows], coverage, sample.weights[rows]) for rows in groups
    )
    floors = [floor for floor in candidates if floor is not None]
    return replace(scale, range_floor=min(*floors, _MAX_RANGE_FLOOR)) if floors else scale


def compute_pseudo_r2(scale: PlattScaling, evidence: Floats, sample: CalibrationSample) -> float:
    """Return McFadden's R squared: the fraction of the null model's log loss that `evidence` removes."""
    if not scale.range_floor:
        return 1.0
    predicted = scale.compute_probabilities(evidence)
    model_loss, null_loss = (
        -np.average(np.log((probabilities * sample.allowed).sum(-1)), weights=sample.weights)
        for probabilities in (predicted, np.average(predicted, 0, sample.weights))
    )
    return float(max(1 - model_loss / null_loss, 0.01))


def _compute_sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits))


def _compute_log_odds(evidence: Floats) -> tuple[Floats, Floats]:
    evidence = evidence + 1e-6
    return np.log(evidence[..., 1:].sum(-1) / evidence[..., 0]), np.log(evidence[..., -1] / evidence[..., 1])


def _fit_platt(log_odds: Floats, truth: Mask, weights: Floats) -> list[float]:
    """Return slope and intercept. Smoothed targets prevent certainty on a small, separable sample."""
    positives, negatives = truth.sum(), (~truth).sum()
    targets = np.where(truth, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    terms = np.column_stack([log_odds, np.ones(len(log_odds))])

    def compute_loss(coefficients: Floats) -> tuple[float, Floats]:
        logits = terms @ coefficients
        loss = weights @ (np.logaddexp(0, logits) - targets * logits)
        return float(loss), terms.T @ (weights * (_compute_sigmoid(logits) - targets))

    from scipy.optimize import minimize  # Inference must not import SciPy, which takes 0.5 s.

    return minimize(compute_loss, np.zeros(2), jac=True, bounds=[(0, None), (None, None)]).x.tolist()
