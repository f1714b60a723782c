"""Exams and their results, in the format of `ophtha exams --json` and `ophtha analyze --json`."""

from collections.abc import Sequence
from typing import Any

from ophtha_daemon.analysis.patient_history import PatientHistory
from ophtha_daemon.analysis.priors import get_reported_priors
from ophtha_daemon.core.measurement_json import describe_asymmetry, describe_measurements, describe_prior
from ophtha_daemon.core.results import EyeResult, deserialize_results, get_eye_key
from ophtha_daemon.core.sign_offs import ResultStatus, SignOff
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.reasons import get_reason_code
from ophtha_daemon.models.serialization import dump_dataclass
from ophtha_daemon.monitoring.status import Json
from ophtha_daemon.reports.scores import filter_details, get_flag_score
from ophtha_daemon.store import exam_summaries, visits
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.error_messages import explain_job_error
from ophtha_daemon.store.exam_summaries import ExamFilter as ExamFilter
from ophtha_daemon.store.instances import list_exam_instances
from ophtha_daemon.store.sign_off_queries import group_current_sign_offs, group_sign_offs
from ophtha_daemon.store.tables import Analysis, Exam, Instance, InstanceState, Revision

_ALL_EXAMS = ExamFilter()
_SIGNED_EYE_FIELDS = ("eye", "eye_key", "outcome", "note", "is_measurement_rejected")
_UNASSIGNED_GROUPS = {
    "skipped": (InstanceState.SKIPPED, InstanceState.SUPERSEDED),
    "held": (InstanceState.HELD,),
    "comparing": (InstanceState.COMPARING,),
}


def list_exam_summaries(session: Session, exam_filter: ExamFilter = _ALL_EXAMS) -> list[Json]:
    return _describe_exams(session, exam_summaries.list_exams(session, exam_filter))


def get_exam_details(session: Session, exam: Exam) -> Json:
    return _describe_exams(session, exam_summaries.summarise_exams(session, [exam]))[0] | {
        "objects": list(map(_describe_instance, list_exam_instances(session, exam.id))),
        "revisions": [_describe_revision(session, revision) for revision in exam.revisions],
    }


def list_unassigned_instances(session: Session, exam_filter: ExamFilter = _ALL_EXAMS) -> Json:
    """Return the instances that belong to no exam, by group. `exam_filter.limit` applies to each group."""
    return {
        name: list(map(_describe_instance, exam_summaries.list_instances(session, exam_filter, *states)))
        for name, states in _UNASSIGNED_GROUPS.items()
    }


def _describe_exams(session: Session, summaries: Sequence[exam_summaries.ExamSummary]) -> list[Json]:
    history = PatientHistory(session, [summary.exam.id for summary in summaries if summary.analysis])
    signed_ids = [item.exam.id for item in summaries if any(row.is_signed for row in item.exam.revisions)]
    histories, current = group_sign_offs(session, signed_ids), group_current_sign_offs(session, signed_ids)
    return [
        _describe_exam(item, history, histories.get(item.exam.id, ()), current.get(item.exam.id, ()))
        for item in summaries
    ]


def _describe_exam(
    summary: exam_summaries.ExamSummary,
    history: PatientHistory,
    sign_offs: Sequence[SignOff],
    current: Sequence[SignOff],
) -> Json:
    exam = summary.exam
    analysis, priors = _describe_analysis(exam.task, summary.analysis), get_reported_priors(history, exam.id)
    for result in analysis["results"]:
        result["priors"] = list(map(describe_prior, priors.get(result["eye"], ())))
        eye_key = get_eye_key(result["eye"], result["series_uid"], result["contradicted_eye"])
        signed = current[0].find_eye(eye_key) if current else None
        result["signed_outcome"] = signed and signed.outcome
    number = exam.revisions[-1].number if exam.revisions else 0
    is_verified = current and current[0].revision == number
    return {name: getattr(exam, name) for name in ("id", "patient_id", "issuer", "date", "task")} | {
        "revision": number,
        "state": summary.state,
        "images": summary.image_count,
        **analysis,
        "result_status": current[0].status if is_verified else ResultStatus.PRELIMINARY,
        "sign_offs": [_describe_sign_off(item, item in current) for item in reversed(sign_offs)],
    }


def _describe_sign_off(sign_off: SignOff, is_current: bool) -> Json:
    return {name: getattr(sign_off, name) for name in ("number", "revision", "account", "signer_name")} | {
        "signed_at": sign_off.signed_at.astimezone().isoformat(timespec="seconds"),
        "is_current": is_current,
        "eyes": [
            {name: getattr(eye, name) for name in _SIGNED_EYE_FIELDS} | {"images": len(eye.image_ids)}
            for eye in sign_off.eyes
        ],
    }


def _describe_instance(instance: Instance) -> Json:
    fields = ("id", "sop_instance_uid", "study_uid", "patient_id", "modality", "eye", "calling_ae", "reason")
    code = instance.get_reason().code if instance.reason else None
    return {name: getattr(instance, name) for name in fields} | {
        "reason_code": code,
        "hold": instance.hold_id,
    }


def _describe_analysis(task: Task, analysis: Analysis | None) -> Json:
    results = deserialize_results(analysis.results) if analysis else []
    return {
        "results": [_describe_eye(task, eye) for eye in results],
        "vcdr_asymmetry": describe_asymmetry(results),
        "failure": analysis and analysis.failure,
    }


def _describe_eye(task: Task, result: EyeResult) -> Json:
    from ophtha_daemon.reports.messages import format_result, get_outcome_label

    def list_references(image_index: int, **fields: Any) -> list[Json]:
        return [vars(source) | fields for source in result.sources[image_index]]

    finding = result.finding
    return {
        "eye": result.eye,
        "series_uid": result.series_uid,
        "contradicted_eye": result.contradicted_eye,
        "outcome": finding.outcome,
        "label": get_outcome_label(finding),
        "verdict": format_result(task, result),
        "reasons": list(finding.reasons),
        "reason_codes": list(map(get_reason_code, finding.reasons)),
        "notes": list(finding.notes),
        "measurements": describe_measurements(finding),
        "flagged": [
            reference
            for flag in finding.flagged
            for reference in list_references(flag.image_index, score=get_flag_score(finding, flag))
        ],
        "rejected": [
            reference
            for index, reason in finding.rejected.items()
            for reference in list_references(index, reason=reason, reason_code=get_reason_code(reason))
        ],
    }


def _describe_revision(session: Session, revision: Revision) -> Json:
    details = {
        "revision": revision.number,
        "created_at": revision.created_at.astimezone().isoformat(timespec="seconds"),
        "images": len(revision.image_ids),
        "error": next((explain_job_error(job.error) for job in revision.jobs if job.error), None),
    }
    if not (analysis := revision.reported_analysis):
        return details
    assert analysis.bundle and analysis.threshold_set
    filtered_details = [filter_details(result.finding) for result in deserialize_results(analysis.results)]
    return details | {
        "model": str(analysis.bundle),
        "model_sha256": analysis.bundle.sha256,
        "thresholds": analysis.threshold_set.values,
        "thresholds_version": analysis.threshold_set.version,
        "software_version": analysis.software_version,
        **_describe_analysis(revision.exam.task, analysis),
        "details": [eye_details and dump_dataclass(eye_details) for eye_details in filtered_details],
        "quoted_priors": [
            {
                "eye": row.eye,
                "exam": row.exam_id,
                "revision": row.number,
                "is_changed": row.is_changed,
                "is_withdrawn": row.is_withdrawn,
            }
            for row in visits.list_references(session, analysis.id)
        ],
        "reports": [
            {
                "kind": report.report_type,
                "study_uid": report.study_uid,
                "sop_instance_uid": report.sop_instance_uid,
                "deliveries": [
                    {"destination": row.destination, "state": row.state, "error": row.error or None}
                    for row in report.deliveries
                ],
            }
            for report in analysis.objects
        ],
    }
