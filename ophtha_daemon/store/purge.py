"""Finding and deleting one patient's rows."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from ophtha_daemon.store import queue, tables
from ophtha_daemon.store.database import record_event
from ophtha_daemon.store.erased_studies import record_erased_studies
from ophtha_daemon.store.patients import get_patient_key
from ophtha_daemon.store.tables import Exam, HeldExam, Instance, ReportObject, Revision, TrainingPatient
from ophtha_daemon.store.visit_tables import IdentityReplacement
from ophtha_daemon.store.watched_files import purge_instance_files


@dataclass(frozen=True)
class PatientFilter:
    """`study_uid`, and the `study_key` derived from it, select one study of a placeholder `patient_id`."""

    patient_id: str
    issuer: str | None
    study_uid: str | None
    study_key: str | None


def _build_condition(patient: PatientFilter) -> ColumnElement[bool]:
    has_id = Instance.patient_id == patient.patient_id
    if patient.issuer is not None:
        has_id &= Instance.issuer == patient.issuer
    if patient.study_uid is None:
        return has_id
    # Instances of one study can spell the placeholder differently, and still share an exam.
    return (Instance.study_uid == patient.study_uid) & (has_id | (Instance.patient_key == patient.study_key))


def list_issuers(session: Session, patient: PatientFilter) -> set[str]:
    return set(session.scalars(select(Instance.issuer).where(_build_condition(patient))))


def delete_patient_rows(
    session: Session, patient: PatientFilter, counts: Counter[str]
) -> tuple[list[str | None], set[int]]:
    """Add the deleted rows to `counts`, and return the files and hold IDs that they referenced.

    Reviews, sign-offs, eye results, prior references and shadow jobs are deleted by cascade.
    """
    instances = session.scalars(select(Instance).where(_build_condition(patient))).all()
    record_erased_studies(session, (instance.study_uid for instance in instances))
    patient_keys = {instance.patient_key for instance in instances}
    # `Exam.key` contains the patient key, and remains when all instances of the exam are superseded.
    spellings = {patient.patient_id, *(instance.patient_id for instance in instances)}
    same_id = select(Exam).where(Exam.patient_id.in_(spellings)).order_by(Exam.id).with_for_update()
    exam_ids = [exam.id for exam in session.scalars(same_id) if get_patient_key(exam.key) in patient_keys]
    instance_ids = select(Instance.id).where(_build_condition(patient))
    of_revisions = tables.Analysis.revision_id.in_(select(Revision.id).where(Revision.exam_id.in_(exam_ids)))
    of_analyses = ReportObject.analysis_id.in_(select(tables.Analysis.id).where(of_revisions))
    reports = session.scalars(select(ReportObject.file).where(of_analyses)).all()
    files = [*(instance.file for instance in instances), *reports]
    reviews = session.scalars(select(tables.Review.id).where(tables.Review.exam_id.in_(exam_ids))).all()
    hold_ids = {instance.hold_id for instance in instances if instance.hold_id}
    hold_ids.update(session.scalars(select(HeldExam.hold_id).where(HeldExam.exam_id.in_(exam_ids))))
    purge_instance_files(session, instance_ids)
    for table, condition in (
        *((child, child.exam_id.in_(exam_ids)) for child in (tables.Delivery, tables.Alert, HeldExam)),
        (tables.Job, tables.Job.exam_id.in_(exam_ids) | tables.Job.image_id.in_(instance_ids)),
        (ReportObject, of_analyses),
        (tables.Analysis, of_revisions),
        (Revision, Revision.exam_id.in_(exam_ids)),
        (tables.StoredFeatures, tables.StoredFeatures.image_id.in_(instance_ids)),
        (Instance, Instance.id.in_(instance_ids)),
        (Exam, Exam.id.in_(exam_ids)),
        (tables.Identity, tables.Identity.patient_key.in_(patient_keys)),
        (IdentityReplacement, IdentityReplacement.patient_key.in_(patient_keys)),
        (tables.StudyOwner, tables.StudyOwner.patient_key.in_(patient_keys)),
    ):
        session.execute(delete(table).where(condition).execution_options(synchronize_session=False))
    counts.update({"images": len(instances), "exams": len(exam_ids), "report objects": len(reports)})
    counts["reviews"] = len(reviews)
    for exam_id in exam_ids:
        record_event(session, "purge", exam=exam_id)
    return files, hold_ids


def list_hold_states(session: Session, hold_id: int) -> set[tables.InstanceState]:
    return set(session.scalars(select(Instance.state).filter_by(hold_id=hold_id)))


def delete_hold(session: Session, hold_id: int) -> Sequence[int]:
    """Return the IDs of the exams that it held."""
    exam_ids = session.scalars(delete(HeldExam).filter_by(hold_id=hold_id).returning(HeldExam.exam_id)).all()
    queue.update_held_flags(session, exam_ids)
    session.execute(delete(tables.Hold).filter_by(id=hold_id))
    return exam_ids


def list_training_names(session: Session, sources: Collection[str]) -> set[str]:
    return set(session.scalars(select(TrainingPatient.patient).where(TrainingPatient.source.in_(sources))))


def list_training_records(session: Session, names: Collection[str]) -> Sequence[TrainingPatient]:
    return session.scalars(select(TrainingPatient).where(TrainingPatient.patient.in_(names))).all()


def delete_training_records(session: Session, records: Collection[TrainingPatient]) -> list[str]:
    """Return the names of the models that `records` belonged to."""
    for record in records:
        session.delete(record)
    bundle_ids = sorted({record.bundle_id for record in records})
    return [str(session.get_one(tables.RegisteredBundle, bundle_id)) for bundle_id in bundle_ids]


def list_copy_directories(session: Session) -> list[str]:
    """Return the backup and export directories that the audit trail records."""
    query = select(tables.Event.details).where(tables.Event.action.in_(("back up", "upgrade", "export")))
    return sorted({details["folder"] for details in session.scalars(query)})
