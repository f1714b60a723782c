"""An eye's prior results, their comparison with its current result, and its Tracking UID."""

import hmac
import uuid
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice

from ophtha_daemon.analysis.patient_history import PatientHistory, Visit
from ophtha_daemon.core.results import Eye, EyeResult, Prior
from ophtha_daemon.models.findings import Measurement, clip_ratio
from ophtha_daemon.models.glaucoma.change import is_vcdr_changed
from ophtha_daemon.store import visits
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.tables import Exam

MAX_PRIORS = 100
"""Per eye. It bounds the output for a test patient who is imaged daily."""


def list_priors(history: PatientHistory, visit: Visit) -> list[list[Prior]]:
    """Return the priors of each result of `visit`, newest first."""
    previous_visits = history.list_previous_visits(visit.exam_id)

    def list_eye_priors(result: EyeResult) -> list[Prior]:
        priors = (
            _build_prior(history, previous, previous_result, visit, result)
            for previous in previous_visits
            for previous_result in previous.results
            if previous_result.eye == result.eye
        )
        return list(islice(priors, MAX_PRIORS))

    return [list_eye_priors(result) if result.eye else [] for result in visit.results]


def get_reported_priors(history: PatientHistory, exam_id: int) -> dict[Eye | None, list[Prior]]:
    """Return the priors of the exam's latest report by eye, including visits that arrived after it."""
    if (visit := history.find_visit(exam_id)) is None:
        return {}
    return dict(zip((result.eye for result in visit.results), list_priors(history, visit), strict=True))


def list_tracking_uids(
    session: Session, history: PatientHistory, exam: Exam, results: Sequence[EyeResult]
) -> list[str | None]:
    """Return a keyed hash of patient and eye for each result, or None if either is not identified."""
    if exam.id not in history.identified_exam_ids:
        return [None] * len(results)
    secret, name = visits.get_tracking_secret(session).value.encode(), visits.get_tracking_name(session, exam)

    def compute_uid(eye: Eye) -> str:
        digest = hmac.digest(secret, f"{name}|{eye}".encode(), "sha256")
        return f"2.25.{uuid.UUID(bytes=digest[:16], version=8).int}"

    return [compute_uid(result.eye) if result.eye else None for result in results]


def reopen_latest_visit(session: Session, exam_id: int) -> None:
    """Schedule a revision of the patient's latest visit if the new result of `exam_id` alters its conclusion.

    The caller holds the `intake` lock.
    """
    latest_id = PatientHistory(session, [exam_id]).get_latest_exam_id(exam_id)
    if latest_id != exam_id and is_change_outdated(session, latest_id):
        visits.reopen_finished_exam(session, latest_id)


def reopen_after_hold(session: Session, exam_ids: Collection[int]) -> None:
    """Like `reopen_latest_visit` for `exam_ids`, whose hold has ended. Each may be the latest visit too."""
    history = PatientHistory(session, exam_ids)
    for latest_id in sorted(set(map(history.get_latest_exam_id, exam_ids))):
        if is_change_outdated(session, latest_id):
            visits.reopen_finished_exam(session, latest_id)


def is_change_outdated(session: Session, exam_id: int) -> bool:
    """Return whether the exam's report and its current priors disagree on whether an eye's vCDR changed."""
    history = PatientHistory(session, [exam_id])
    if not ((visit := history.find_visit(exam_id)) and visit.analysis_id):
        return False
    references = visits.list_references(session, visit.analysis_id)
    for eye, priors in get_reported_priors(history, exam_id).items():
        changed_ids = {row.exam_id for row in references if row.eye == eye and row.is_changed}
        # A prior that became incomparable, as after reprocessing with another model, refutes nothing.
        unchanged_ids = {row.exam_id for row in priors if row.vcdr_change is not None and not row.is_changed}
        is_changed = any(prior.is_changed for prior in priors)
        if (is_changed and not changed_ids) or (not is_changed and changed_ids & unchanged_ids):
            return True
    return False


def _build_prior(
    history: PatientHistory, previous: Visit, previous_result: EyeResult, visit: Visit, result: EyeResult
) -> Prior:
    finding = previous_result.finding
    vcdr = finding.measurements[0].vcdr if finding.measurements else None
    if vcdr and previous.bundle_id == visit.bundle_id:  # A corrected offset must not appear as a trend.
        offset, previous_offset = (item.thresholds.get("vcdr_offset", 0) for item in (visit, previous))
        vcdr = _shift_ratio(vcdr, offset - previous_offset)
    prior = Prior(
        date=history.dates[previous.exam_id],
        outcome=finding.outcome,
        vcdr=vcdr,
        flagged_count=len(finding.flagged),
        exam_id=previous.exam_id,
        analysis_id=previous.analysis_id,
        is_signed=bool(previous.sign_off and previous.sign_off.find_eye(previous_result.eye_key)),
    )
    if not (finding.measurements and result.finding.measurements):
        return prior
    devices = {
        history.get_device(previous.exam_id, previous_result),
        history.get_device(visit.exam_id, result),
    }
    if reason := _find_incomparable_reason(previous, visit, devices):
        return replace(prior, incomparable_reason=reason)
    # Rounded, so that floating-point error cannot push a change past the repeatability.
    change = round(_get_uncorrected_vcdr(visit, result) - _get_uncorrected_vcdr(previous, previous_result), 6)
    is_changed = is_vcdr_changed(change, visit.thresholds["vcdr_repeatability"])
    return replace(prior, vcdr_change=change, is_changed=is_changed)


def _find_incomparable_reason(previous: Visit, visit: Visit, devices: set[str]) -> str | None:
    if "" in devices:
        return "the camera is not recorded"
    if len(devices) > 1:
        return "taken with another camera"
    if previous.bundle_id != visit.bundle_id:
        return "measured by another model"
    if not visit.thresholds.get("vcdr_repeatability"):
        return "the model's repeatability has not been measured"
    return None


def _shift_ratio(ratio: Measurement, offset: float) -> Measurement:
    low, high = (None if bound is None else clip_ratio(bound + offset) for bound in (ratio.low, ratio.high))
    return Measurement(clip_ratio(ratio.value + offset), low, high)


def _get_uncorrected_vcdr(visit: Visit, result: EyeResult) -> float:
    return result.finding.measurements[0].vcdr.value - visit.thresholds.get("vcdr_offset", 0)
