"""Signing an exam as the console does, and reading the signed reports."""

from ophtha_daemon.core.sign_offs import SignedEye
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.store import exam_history, eye_results, sign_offs
from ophtha_daemon.store.sign_off_queries import list_sign_offs
from tests.reports.examples import find_items


def build_submission(
    harness, exam_id=1, *, account="ada", name="Example^Ada", note="", rejected=(), **outcomes
):
    """Return the arguments of `sign_exam` for the exam as it is now. `outcomes` is keyed by eye."""
    with harness.home.database.begin_read() as session:
        report = exam_history.get_current_report(session, exam_history.find_exam(session, exam_id))
        image_ids = eye_results.group_image_ids_by_eye(session, exam_id)
        return {
            "exam_id": exam_id,
            "eyes": [
                SignedEye(key, Outcome(outcome), tuple(image_ids[key]), note, key in rejected)
                for key, outcome in outcomes.items()
            ],
            "account": account,
            "signer_name": name,
            "displayed_revision": report.revision.number if report else 0,
            "displayed_sign_off_count": len(list_sign_offs(session, exam_id)),
        }


def submit_sign_off(harness, submission):
    with harness.home.database.begin_write() as session:
        return sign_offs.sign_exam(session, **submission)


def sign_exam(harness, exam_id=1, **options):
    return submit_sign_off(harness, build_submission(harness, exam_id, **options))


def list_predecessors(report):
    """Return the purpose of each predecessor document, by SOP Instance UID."""
    return {
        item.ReferencedSOPInstanceUID: item.PurposeOfReferenceCodeSequence[0].CodeMeaning
        for study in report.get("PredecessorDocumentsSequence", ())
        for series in study.ReferencedSeriesSequence
        for item in series.ReferencedSOPSequence
    }


def list_values(report, code_value):
    """Return the text or the code value of each content item with the concept `code_value`."""
    return [
        item.get("TextValue") or item.ConceptCodeSequence[0].CodeValue
        for item in find_items(report, code_value)
    ]
