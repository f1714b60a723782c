"""Manual resolution of identity conflicts. No header is edited: one version is superseded, or both remain."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from ophtha_daemon.intake import grouping, identity
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.reasons import Reason, ReasonCode
from ophtha_daemon.store import exams, eye_results, holds, outbox, patients, removals, visits
from ophtha_daemon.store.database import Session, record_event
from ophtha_daemon.store.image_removals import add_image_removals
from ophtha_daemon.store.missing_objects import reopen_affected_exams
from ophtha_daemon.store.removal_tables import Removal
from ophtha_daemon.store.tables import Conflict, Hold, Identity, Instance, InstanceState

Keep = Literal["existing", "new", "both"]

_VERSION_FIELDS = ("patient_id", "issuer", "patient_name", "birth_date", "study_uid", "eye")


def describe_open_holds(session: Session, limit: int | None = None) -> list[dict[str, Any]]:
    """Return the unresolved holds, oldest first, each with its existing and new versions."""
    return [_describe_hold(session, hold) for hold in holds.list_open_holds(session, limit)]


def resolve_hold(session: Session, hold_id: int, keep: Keep) -> list[Removal]:
    """Supersede the versions that `keep` excludes. Return the objects that must be removed from the PACS."""
    hold = holds.lock_hold(session, hold_id)
    if hold.open_key is None:
        raise OphthaError(f"Hold {hold_id} is already resolved. `ophtha exams reopen {hold_id}` undoes that.")
    if keep == "both" and hold.conflict is Conflict.IMAGE:
        raise OphthaError("One UID cannot name two images. Use --keep existing or --keep new.")
    last_removal_id = removals.get_last_id(session)
    held = holds.list_hold_instances(session, hold, InstanceState.HELD)
    contradicted = _list_contradicted(session, hold, held) if keep == "new" else []
    reduced_exam_ids = {instance.exam_id for instance in contradicted if instance.exam_id}
    reason = Reason(ReasonCode.SUPERSEDED, f"set aside when hold {hold.id} was resolved")
    for instance in held if keep == "existing" else contradicted:
        exams.mark_superseded(session, instance, reason)
        instance.hold_id = hold.id
    add_image_removals(session, contradicted)
    holds.close_hold(session, hold)
    if keep != "existing":
        _accept_instances(session, hold.conflict, held, replace=keep == "new")
    for instance in {(row.study_uid, row.date, row.modality): row for row in held}.values():
        reopen_affected_exams(session, instance)
    for exam_id in reduced_exam_ids:  # Not deferred to closing, which another hold may block.
        eye_results.update_worklist_fields(session, exams.lock_exam(session, exam_id))
    record_event(session, "resolve hold", {"hold": hold.id, "keep": keep})
    outbox.withdraw_reports(session, reduced_exam_ids)
    return removals.list_removals_after(session, last_removal_id)


def reopen_hold(session: Session, hold_id: int) -> int:
    """Reassign the instances that the resolution superseded, which holds them again. Return their count."""
    hold = holds.lock_hold(session, hold_id)
    if not (superseded := holds.list_hold_instances(session, hold, InstanceState.SUPERSEDED)):
        raise OphthaError(f"Hold {hold_id} cannot be reopened: it has set no image aside.")
    for instance in superseded:
        grouping.assign_to_exam(session, instance)
    record_event(session, "reopen hold", {"hold": hold.id})
    return len(superseded)


def _list_contradicted(session: Session, hold: Hold, held: Sequence[Instance]) -> list[Instance]:
    """Return the instances in exams that conflict with those in `held`."""
    rows, first = holds.list_held_exam_instances(session, hold), held[0]
    if hold.conflict is Conflict.STUDY:
        rows = [row for row in rows if row.study_uid == first.study_uid]
        return [row for row in rows if row.patient_key != first.patient_key]
    if hold.conflict is Conflict.PATIENT:
        rows = [row for row in rows if row.patient_key == first.patient_key]
        return [row for row in rows if not identity.is_same_patient(row, first)]
    uids = {row.sop_instance_uid for row in held}
    return [row for row in rows if row.sop_instance_uid in uids]


def _describe_hold(session: Session, hold: Hold) -> dict[str, Any]:
    held = holds.list_hold_instances(session, hold, InstanceState.HELD)
    first, existing = held[0], _count_versions(_list_contradicted(session, hold, held))
    if not existing:  # The conflicting name is from a previous visit.
        patient = {"patient_id": first.patient_id, "issuer": first.issuer, "images": 0}
        identities = patients.list_identities(session, first.patient_key)
        existing = [version | patient for version in _count_versions(identities)]
    return {
        "id": hold.id,
        "conflict": hold.conflict,
        "reason": first.reason,
        "reason_code": first.get_reason().code,
        "existing": existing,
        "new": _count_versions(held),
    }


def _count_versions(rows: Sequence[Instance | Identity]) -> list[dict[str, Any]]:
    counts = Counter(tuple(getattr(row, name, None) for name in _VERSION_FIELDS) for row in rows)
    return [dict(zip(_VERSION_FIELDS, values, strict=True), images=count) for values, count in counts.items()]


def _accept_instances(session: Session, conflict: Conflict, held: Sequence[Instance], replace: bool) -> None:
    """Accept the identity of `held`, with `replace` instead of the stored ones, and assign them to exams."""
    first = held[0]
    if conflict is Conflict.STUDY:
        if replace or first.patient_key not in patients.list_study_owners(session, first.study_uid):
            patients.add_study_owner(session, first, replace=replace)
    elif conflict is Conflict.PATIENT:
        if replace:
            patients.delete_identities(session, first.patient_key)
            visits.record_identity_replacement(session, first.patient_key)
        identity.accept_identity(session, first, patients.list_identities(session, first.patient_key))
    for instance in held:  # Any that remained HELD would extend the hold to the first one's exam.
        instance.state = InstanceState.COMPARING
    for instance in held:
        grouping.assign_to_exam(session, instance)
