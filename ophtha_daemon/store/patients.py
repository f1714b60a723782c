"""Statements on a patient's identities, study ownership and stored series."""

import datetime
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, bindparam, delete, func, select

from ophtha_daemon.store.database import Session, list_column_values
from ophtha_daemon.store.tables import Identity, Instance, StudyOwner

STUDY_KEY_PREFIX = "study:"
"""Starts the patient key of a placeholder ID."""

_STUDY_OWNERS = select(StudyOwner.patient_key).where(StudyOwner.study_uid == bindparam("uid"))
_IDENTITIES = select(Identity).where(Identity.patient_key == bindparam("key")).order_by(Identity.id)


def get_patient_key(exam_key: str) -> str:
    return exam_key.partition("|")[2].partition("|")[0]


def list_study_owners(session: Session, study_uid: str) -> Sequence[str]:
    return list_column_values(session, _STUDY_OWNERS, {"uid": study_uid})


def add_study_owner(session: Session, instance: Instance, *, replace: bool = False) -> None:
    """Add the patient of `instance` as an owner of its study; with `replace`, as the only one."""
    if replace:
        session.execute(delete(StudyOwner).where(StudyOwner.study_uid == instance.study_uid))
    session.add(StudyOwner(study_uid=instance.study_uid, patient_key=instance.patient_key))


def list_identities(session: Session, patient_key: str) -> Sequence[Identity]:
    return session.scalars(_IDENTITIES, {"key": patient_key}).all()


def add_identity(session: Session, patient_key: str, name: str, birth_date: str) -> None:
    session.add(Identity(patient_key=patient_key, patient_name=name, birth_date=birth_date))


def delete_identities(session: Session, patient_key: str) -> None:
    session.execute(delete(Identity).where(Identity.patient_key == patient_key))


def list_series_files(session: Session, patient_id: str) -> Sequence[Row[str, str, str | None]]:
    """Return (issuer, study UID, one spool file or None) for each series with `patient_id`."""
    columns = Instance.issuer, Instance.study_uid
    query = select(*columns, func.max(Instance.file)).where(Instance.patient_id == patient_id)
    return session.execute(query.group_by(*columns, Instance.series_uid)).all()


def list_adjacent_series(session: Session, instance: Instance) -> Sequence[Row[str, str, Any, Any]]:
    """Return (first timestamp, study UID, date, exam ID) per series of the patient, within two days."""
    assert instance.date
    margin = datetime.timedelta(days=2)
    columns = Instance.study_uid, Instance.date, Instance.exam_id
    query = select(func.min(Instance.taken_at), *columns).where(
        Instance.patient_id == instance.patient_id,
        Instance.patient_key == instance.patient_key,
        Instance.exam_id.is_not(None),
        Instance.date.between(instance.date - margin, instance.date + margin),
    )
    return session.execute(query.group_by(Instance.series_uid, *columns).order_by(Instance.exam_id)).all()


def find_study_date(session: Session, instance: Instance, start: str, end: str) -> datetime.date | None:
    """Return the date of the study's first instance in an exam with `taken_at` from `start` to `end`."""
    is_same_study = Instance.study_uid == instance.study_uid, Instance.patient_key == instance.patient_key
    query = select(Instance.date).where(*is_same_study, Instance.taken_at.between(start, end))
    return session.scalar(query.where(Instance.exam_id.is_not(None)).order_by(Instance.id).limit(1))
