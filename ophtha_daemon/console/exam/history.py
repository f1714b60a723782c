"""The history tables of the exam page: previous revisions and the patient's other visits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ophtha_daemon.core.results import Eye, deserialize_results
from ophtha_daemon.core.sign_offs import SignOff
from ophtha_daemon.reports import messages
from ophtha_daemon.reports.referenced_images import ReportEvidence
from ophtha_daemon.reports.summary import EyeSummary, describe_changes
from ophtha_daemon.store import exam_history, eye_results, review_queries, sign_off_queries
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.review_rules import EyeReviews, group_valid_reviews
from ophtha_daemon.store.tables import Analysis, Exam

_MAX_VISITS = 12


@dataclass(frozen=True)
class HistoryEntry:
    exam: Exam
    analysis: Analysis | None = None
    is_withdrawn: bool = False
    reviews: Mapping[str, EyeReviews] = field(default_factory=dict)
    """Another visit's valid reviews, by eye key."""
    is_held: bool = False
    sign_offs: Sequence[SignOff] = ()

    @cached_property
    def headlines(self) -> dict[Eye | None, list[EyeSummary]]:
        """Summaries by eye. Empty if the report is missing, withdrawn or a failure report."""
        if self.analysis is None or self.is_withdrawn or self.analysis.failure:
            return {}
        summaries: dict[Eye | None, list[EyeSummary]] = {}
        for result in deserialize_results(self.analysis.results):
            parts = messages.format_result_parts(self.exam.task, result.finding)
            summaries.setdefault(result.eye, []).append(EyeSummary("", *parts, result=result))
        not_imaged = [EyeSummary("", *messages.format_not_imaged(self.exam.task))]
        return {"R": not_imaged, "L": not_imaged, **summaries}


def list_previous_revisions(session: Session, exam: Exam, current: Analysis | None) -> list[HistoryEntry]:
    reports = exam_history.list_reports(session, exam)
    return [HistoryEntry(exam, *report) for report in reports if report[0] is not current]


def list_changes(replaced: HistoryEntry, current: Analysis, evidence: ReportEvidence) -> list[str]:
    """Describe each eye's change as the report does. Empty if `replaced` is withdrawn."""
    if replaced.is_withdrawn or not replaced.analysis:
        return []
    previous = deserialize_results(replaced.analysis.results)
    return describe_changes(replaced.exam.task, previous, deserialize_results(current.results), evidence)


def list_other_visits(session: Session, exam: Exam, patient_key: str) -> list[HistoryEntry]:
    visits, entries = exam_history.list_other_exams(session, exam, patient_key, _MAX_VISITS), []
    visit_ids = [visit.id for visit in visits]
    reviews = review_queries.group_reviews(session, visit_ids)
    image_ids = eye_results.group_exam_image_ids(session, list(reviews))
    sign_offs = sign_off_queries.group_current_sign_offs(session, visit_ids)
    for visit in visits:
        analysis, is_withdrawn = next(iter(exam_history.list_reports(session, visit)), (None, False))
        eyes = group_valid_reviews(reviews[visit.id], image_ids.get(visit.id, {}))
        is_held = exam_history.is_held(session, visit.id)
        entries.append(
            HistoryEntry(visit, analysis, is_withdrawn, eyes, is_held, sign_offs.get(visit.id, ()))
        )
    return entries
