"""Assignment of an instance to its exam, or to a hold if it conflicts with stored data.

Callers hold the `intake` lock.
"""

from ophtha_daemon.intake import identity
from ophtha_daemon.intake.exam_dates import assign_exam_date
from ophtha_daemon.models.reasons import LEGACY_CODES, Reason, ReasonCode
from ophtha_daemon.store import exams, holds, instances, patients
from ophtha_daemon.store.database import Session, get_current_time
from ophtha_daemon.store.missing_objects import reopen_affected_exams
from ophtha_daemon.store.tables import Conflict, Instance, InstanceState

_CONFLICTS = {
    ReasonCode.STUDY_CONFLICT: (Conflict.STUDY, "one study under two patient IDs"),
    ReasonCode.PATIENT_CONFLICT: (Conflict.PATIENT, "one patient ID with two names or birth dates"),
    ReasonCode.UID_EXAM_CONFLICT: (Conflict.IMAGE, "one image UID under two patients, studies or dates"),
    ReasonCode.UID_EYE_CONFLICT: (Conflict.IMAGE, "one image UID with two statements of the eye"),
    ReasonCode.UID_PIXEL_CONFLICT: (Conflict.IMAGE, "one image UID with two pictures"),
}


def assign_to_exam(session: Session, instance: Instance, *, is_new_uid: bool = False) -> None:
    """Save a routed `instance` as in an exam, as held, or for comparison with the active version."""
    assign_exam_date(session, instance)
    owners = patients.list_study_owners(session, instance.study_uid)
    identities = patients.list_identities(session, instance.patient_key)
    existing = None if is_new_uid else instances.find_active_version(session, instance)
    exam_key = build_exam_key(instance)
    instance.state, instance.hold_id, instance.reason = InstanceState.COMPARING, None, ""
    if owners and instance.patient_key not in owners:
        create_hold(session, instance, ReasonCode.STUDY_CONFLICT)
    elif identities and not identity.find_identity(identities, instance):
        create_hold(session, instance, ReasonCode.PATIENT_CONFLICT)
    elif existing and (build_exam_key(existing), existing.study_uid) != (exam_key, instance.study_uid):
        create_hold(session, instance, ReasonCode.UID_EXAM_CONFLICT)
    elif existing and existing.eye != instance.eye:
        create_hold(session, instance, ReasonCode.UID_EYE_CONFLICT)
    elif existing:
        instances.start_comparison(session, instance)
    else:
        exam = exams.lock_or_create_exam(session, exam_key, instance)
        holds.extend_holds(session, exam, instance)
        exam.changed_at, instance.exam_id = get_current_time(session), exam.id
        identity.accept_identity(session, instance, identities)
        if not owners:
            patients.add_study_owner(session, instance)
        instances.add_instance(session, instance, InstanceState.IN_EXAM)


def create_hold(session: Session, instance: Instance, code: ReasonCode) -> None:
    """Hold `instance` and every exam that the conflict `code` affects."""
    conflict, message = _CONFLICTS[code]
    scope = instance.patient_key if conflict is Conflict.PATIENT else instance.study_uid
    # Open holds from release 0.1.0 have that release's text in their key.
    cause = next((text for text, legacy_code in LEGACY_CODES.items() if legacy_code is code), code)
    key = "|".join((cause, scope, instance.patient_key, instance.patient_name, instance.birth_date))
    hold = holds.add_to_hold(session, instance, conflict, key, build_exam_key(instance))
    instance.hold_id, instance.reason = hold.id, Reason(code, message)
    instances.add_instance(session, instance, InstanceState.HELD)
    reopen_affected_exams(session, instance)


def build_exam_key(instance: Instance) -> str:
    assert instance.modality
    key = f"{instance.modality.task}|{instance.patient_key}"
    return f"{key}|{instance.date or instance.study_uid}" if identity.has_real_id(instance) else key
