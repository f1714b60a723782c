"""The rows of the exam tables on the worklist, operations and comparison pages."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ophtha_daemon.core.sign_offs import SignOff
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.reports.messages import get_outcome_label
from ophtha_daemon.store import (
    exam_history,
    eye_results,
    registry,
    review_queries,
    sign_off_queries,
    worklist,
)
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.exam_summaries import get_exam_states
from ophtha_daemon.store.findings import load_findings
from ophtha_daemon.store.review_rules import EyeReviews, group_valid_reviews
from ophtha_daemon.store.tables import Exam, Review

_REPORTED_STATES = ("delivering", "delivered", "reported")
_Result = tuple[Outcome, str]
"""An eye's outcome and its label."""


@dataclass(frozen=True)
class EyeEntry:
    laterality: str
    """R, L, or empty if not stated."""
    result: str | None
    has_later_images: bool
    reviews: EyeReviews
    headline: Review | None
    """The review that is displayed in place of `result`."""


@dataclass(frozen=True)
class ExamEntry:
    exam: Exam
    name: str
    birth_date: str
    state: str
    eyes: list[EyeEntry]
    is_model_withdrawn: bool
    sign_offs: Sequence[SignOff] | None
    """The current ones; None if the exam was never signed."""

    @property
    def is_urgent(self) -> bool:
        return self.exam.worklist_priority in worklist.URGENT_PRIORITIES and not self.exam.is_reviewed


def build_entries(session: Session, exams: Sequence[Exam]) -> list[ExamEntry]:
    exam_ids = [exam.id for exam in exams]
    eyes = worklist.list_reported_eyes(session, exam_ids)
    relabelled = (Outcome.UNGRADABLE, Outcome.ADVANCED)  # Any other outcome is its own label.
    findings = load_findings(session, {eye.analysis_id for eye in eyes if eye.outcome in relabelled})
    results = defaultdict[int, dict[str, _Result]](dict)
    for eye in eyes:
        finding = findings.get((eye.analysis_id, eye.eye_key))
        results[eye.exam_id][eye.eye_key] = (
            eye.outcome,
            get_outcome_label(finding) if finding else eye.outcome,
        )
    reviews = review_queries.group_reviews(session, exam_ids)
    sign_offs = sign_off_queries.group_current_sign_offs(session, exam_ids)
    withdrawn_bundle_ids = registry.list_withdrawn_bundle_ids(session)
    affected_ids = {eye.exam_id for eye in eyes if eye.bundle_id in withdrawn_bundle_ids}
    patients, states = worklist.get_patients(session, exam_ids), get_exam_states(session, exam_ids)
    unreported_ids = {exam_id for exam_id in results if states.get(exam_id) not in _REPORTED_STATES}
    image_ids = eye_results.group_exam_image_ids(session, unreported_ids.union(reviews))

    def build_entry(exam: Exam) -> ExamEntry:
        ids_by_eye, exam_results, outdated_keys = image_ids.get(exam.id, {}), results[exam.id], set()
        if exam.id in unreported_ids:  # Omit or mark the results of eyes whose images have changed since.
            report = exam_history.get_current_report(session, exam)
            exam_results = {
                key: result for key, result in exam_results.items() if report and key in ids_by_eye
            }
            covered_ids = set(report.revision.image_ids if report else ())
            outdated_keys = {key for key in exam_results if not covered_ids.issuperset(ids_by_eye[key])}
        eye_reviews = group_valid_reviews(reviews[exam.id], ids_by_eye)
        return ExamEntry(
            exam,
            *patients.get(exam.id, ("", "")),
            states.get(exam.id, "withdrawn"),
            list(_iter_eye_entries(exam_results, outdated_keys, eye_reviews)),
            exam.id in affected_ids,
            sign_offs.get(exam.id),
        )

    return list(map(build_entry, exams))


def _iter_eye_entries(
    results: Mapping[str, _Result], outdated_keys: set[str], eye_reviews: Mapping[str, EyeReviews]
) -> Iterator[EyeEntry]:
    for key in dict.fromkeys((*results, *(key for key, eye in eye_reviews.items() if eye.reviews))):
        outcome, label = results.get(key, (None, None))
        reviews = eye_reviews.get(key, EyeReviews(frozenset(), ()))
        laterality = key if key in ("R", "L") else ""
        yield EyeEntry(laterality, label, key in outdated_keys, reviews, reviews.select_headline(outcome))
