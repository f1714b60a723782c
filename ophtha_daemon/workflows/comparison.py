"""Compares the shadow model with the active model, and both with the reviews."""

import math
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np

from ophtha_daemon.datasets import review_labels
from ophtha_daemon.datasets.review_labels import EyeLabel
from ophtha_daemon.models.evaluation import intervals
from ophtha_daemon.models.evaluation.results import Estimate, Table
from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.store import registry, review_queries
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.review_queries import EyeOutcomes, get_latest_outcomes
from ophtha_daemon.store.tables import Mode

_MAX_DISAGREEMENTS = 100
_BASES = {
    "random_sample": "Against the random sample (unbiased)",
    "all_reviews": "Against all reviews (biased towards hard and abnormal eyes)",
}


def score_agreement(review: Outcome, result: Outcome) -> float:
    """Return 1 if both agree on the presence of disease, 0 if not, and NaN unless both are definite."""
    return review.is_diseased == result.is_diseased if review.is_definite and result.is_definite else math.nan


_MEASURES: dict[str, tuple[str, Callable[[Outcome, Outcome], float]]] = {
    "agreement": (
        "Gradable eyes with a definite, right answer",
        lambda review, result: score_agreement(review, result) == 1 if review.is_definite else math.nan,
    ),
    "coverage": (
        "Gradable eyes with a definite answer",
        lambda review, result: result.is_definite if review.is_definite else math.nan,
    ),
    "decided_sensitivity": (
        "Sensitivity of the definite answers",
        lambda review, result: score_agreement(review, result) if review.is_diseased else math.nan,
    ),
    "decided_specificity": (
        "Specificity of the definite answers",
        lambda review, result: math.nan if review.is_diseased else score_agreement(review, result),
    ),
    "withheld": (
        "Ungradable eyes with no definite answer",
        lambda review, result: math.nan if review.is_definite else not result.is_definite,
    ),
}


@dataclass(frozen=True)
class Disagreement:
    exam_id: int
    eye: str | None
    active: Outcome
    shadow: Outcome
    review: Outcome | None
    """None if the eye has no review of all its images, or its reviewers disagree."""


@dataclass(frozen=True)
class ReviewEvaluation:
    """The models' metrics on a set of reviewed eyes."""

    eyes: int
    metrics: dict[str, dict[str, Estimate]]
    """By measure, then by `active`, `shadow` and `difference`; only `shadow` if no model is active."""


@dataclass(frozen=True)
class Comparison:
    task: Task
    active: str | None
    shadow: str
    outcomes: Counter[tuple[Outcome | None, Outcome]]
    """Eye counts by (active outcome, shadow outcome). The first is None if no model is active."""
    agreement: Estimate
    """The fraction of exams in which both models give every eye the same outcome."""
    disagreements: list[Disagreement]
    """The newest first, at most `_MAX_DISAGREEMENTS`."""
    evaluations: dict[str, ReviewEvaluation]
    notes: list[str]

    @property
    def tables(self) -> list[Table]:
        present = [outcome for outcome in Outcome if any(outcome in pair for pair in self.outcomes)]
        rows: list[list[str | int | Estimate]] = [
            [first or "no active model", *(self.outcomes[first, second] for second in present)]
            for first in (None, *present)
            if any(pair[0] is first for pair in self.outcomes)
        ]
        corner = f"{self.active or '-'} (rows), {self.shadow} (columns)"
        title = f"Outcomes of {self.outcomes.total()} eyes"
        tables = [Table(title, [corner, *present], rows)] if rows else []
        models = [f"Active {self.active}"] * bool(self.active) + [f"Shadow {self.shadow}"]
        columns = ["With 95 % intervals", *models, *["Shadow less active"] * bool(self.active)]
        for basis, result in self.evaluations.items():
            if result.eyes:
                rows = [[_MEASURES[name][0], *row.values()] for name, row in result.metrics.items()]
                tables.append(Table(f"{_BASES[basis]}: {result.eyes} eyes", columns, rows))
        return tables


def compare_models(session: Session, task: Task) -> Comparison | None:
    """Compare on the eyes that both models scored and neither was fitted on. None if there is no shadow."""
    active, shadow = (registry.get_active_bundle(session, task, mode) for mode in (Mode.ACTIVE, Mode.SHADOW))
    if shadow is None:
        return None
    models = {"active": active, "shadow": shadow} if active else {"shadow": shadow}
    labels = review_labels.list_eye_labels(session, task)
    seen = set().union(*(review_labels.find_seen_exams(session, model, labels) for model in models.values()))
    waiting = review_queries.list_shadow_queue_exam_ids(session, task)
    pending = waiting | review_queries.list_held_exam_ids(session)
    results = {role: get_latest_outcomes(session, bundle) for role, bundle in models.items()}
    scored = [eye for eye in results["shadow"] if eye[0] not in pending]
    common = [eye for eye in scored if not active or eye in results["active"]]
    unseen = [eye for eye in common if eye[0] not in seen]
    pairs = {eye: (results["active"][eye] if active else None, results["shadow"][eye]) for eye in unseen}

    reviews = {(label.exam_id, label.eye_key): label.outcome for label in labels if label.is_comparable}
    differing = [
        Disagreement(exam_id, key if key in ("R", "L") else None, first, second, reviews.get((exam_id, key)))
        for (exam_id, key), (first, second) in pairs.items()
        if first and first is not second
    ]
    exam_count = len({exam_id for exam_id, _ in pairs}) if active else 0
    agreeing_count = exam_count - len({item.exam_id for item in differing})
    sample = review_labels.list_eye_labels(session, task, only_sampled=True)
    references = {
        basis: [label for label in _filter_labels(subset, pairs) if label.is_comparable]
        for basis, subset in (("random_sample", sample), ("all_reviews", labels))
    }
    seen_count, unscored_count = len(common) - len(pairs), len(scored) - len(common)
    is_demonstration = any(bundle.is_demonstration for bundle in models.values())
    notes = {
        "The figures of a demonstration model say nothing about clinical accuracy.": is_demonstration,
        f"Eyes left out, since a model was trained or tuned on their patients: {seen_count}.": seen_count,
        f"Eyes left out, since {active} has not read them: {unscored_count}.": unscored_count,
        **dict.fromkeys(review_labels.list_dispute_notes(_filter_labels(labels, pairs)), True),
        **{
            f"Random sample: {note}": True
            for note in review_labels.list_dispute_notes(_filter_labels(sample, pairs))
        },
        f"Exams that wait for the shadow: {len(waiting)}.": waiting,
        "No eye of the random sample can be used yet, so no figure here is unbiased. Label more in the "
        "labelling queue.": not references["random_sample"],
        review_labels.get_unblinded_warning(references["random_sample"]): True,
    }
    return Comparison(
        task=task,
        active=str(active) if active else None,
        shadow=str(shadow),
        outcomes=Counter(pairs.values()),
        agreement=intervals.compute_exact_proportion(agreeing_count, exam_count),
        disagreements=sorted(differing, key=lambda item: -item.exam_id)[:_MAX_DISAGREEMENTS],
        evaluations={basis: _evaluate_reviews(subset, results) for basis, subset in references.items()},
        notes=[note for note, applies in notes.items() if note and applies],
    )


def _filter_labels(labels: list[EyeLabel], eyes: Container[tuple[int, str]]) -> list[EyeLabel]:
    return [label for label in labels if (label.exam_id, label.eye_key) in eyes]


def _evaluate_reviews(labels: list[EyeLabel], results: dict[str, EyeOutcomes]) -> ReviewEvaluation:
    patients = np.array([label.patient for label in labels])
    metrics = {}
    for name, (_, measure) in _MEASURES.items():
        hits, row = {}, {}
        for role, outcomes in results.items():
            hits[role] = np.array([measure(e.outcome, outcomes[e.exam_id, e.eye_key]) for e in labels], float)
            valid = ~np.isnan(hits[role])
            row[role] = intervals.estimate_proportion(hits[role][valid], patients[valid].tolist(), seed=0)
        if "active" in hits:
            active, shadow = hits["active"], hits["shadow"]
            row["difference"] = intervals.estimate_difference(active, shadow, patients.tolist(), seed=0)
        metrics[name] = row
    return ReviewEvaluation(len(labels), metrics)
