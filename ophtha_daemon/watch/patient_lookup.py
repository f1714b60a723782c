"""Confirmation of a patient ID by C-FIND, in the PACS and the modality worklist."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import cast

from pydicom import Dataset

from ophtha_daemon.core.settings import DicomServer, Settings
from ophtha_daemon.dicom import client
from ophtha_daemon.dicom.client import PeerUnavailableError
from ophtha_daemon.dicom.header import get_items, get_text
from ophtha_daemon.dicom.issuer import has_conflict, read_issuer
from ophtha_daemon.dicom.query import FIND, WORKLIST_FIND, send_query
from ophtha_daemon.intake.identity import is_same_patient
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Instance

_RETURN_KEYS = (
    *("PatientName", "PatientBirthDate", "PatientSex", "IssuerOfPatientID"),
    *("StudyInstanceUID", "AccessionNumber"),
)
_STEPS, _STEP_DATE = "ScheduledProcedureStepSequence", "ScheduledProcedureStepStartDate"


@dataclass(frozen=True)
class PatientRecord:
    """The field names are stored, as the keys of `FileGroup.patient`."""

    patient_id: str
    patient_name: str = ""
    birth_date: str = ""
    sex: str = ""
    issuer: str = ""
    study_uid: str = ""
    """Empty unless a worklist has an eye examination on the date."""
    accession_number: str = ""


def find_records(home: Home, patient_id: str, date: datetime.date) -> list[PatientRecord]:
    """Return a record for each study and worklist item with exactly `patient_id`.

    Raise `PeerUnavailableError` if any peer fails, since it could know another patient with that ID.
    """
    if {"*", "?"} & set(patient_id):  # A query cannot escape its wildcards.
        return []
    settings, responses = home.settings, []
    for peer in (*(peer for peer in settings.peers if peer.retrieve != "never"), *settings.worklists):
        try:
            responses += _query_peer(home, peer, patient_id)
        except PeerUnavailableError as error:
            raise PeerUnavailableError(f"{peer}: {error}") from None
    if not responses:
        raise PeerUnavailableError("no peer offers C-FIND; add one to [[worklists]], or set watch.trusted")
    # A peer may match without regard to case, or ignore the key.
    matches = (match for response in responses for match in response)
    return [
        _build_record(match, date, settings)
        for match in matches
        if get_text(match, "PatientID") == patient_id
    ]


def _query_peer(home: Home, peer: DicomServer, patient_id: str) -> list[list[Dataset]]:
    """Return the matches of each query that `peer` offers: for studies, and for worklist items."""
    contexts, timeout = (
        client.build_default_contexts(FIND, WORKLIST_FIND),
        home.settings.delivery.timeout_seconds,
    )
    with client.open_association(home.settings, home.directory, peer, contexts, timeout) as association:
        sop_classes = sorted(client.get_accepted_classes(association))
        return [send_query(association, _build_query(name, patient_id), name) for name in sop_classes]


def is_compatible(first: PatientRecord, second: PatientRecord) -> bool:
    """An absent issuer matches any: a worklist often omits the one that the PACS adds."""
    has_other_issuer = first.issuer and second.issuer and has_conflict(first.issuer, second.issuer)
    return not has_other_issuer and is_same_patient(cast(Instance, first), cast(Instance, second))


def merge_records(records: Sequence[PatientRecord]) -> PatientRecord | None:
    """Return the one patient that `records` describe, or None if they are empty or conflict."""
    patients = list(dict.fromkeys(replace(record, study_uid="", accession_number="") for record in records))
    if not patients or not all(is_compatible(*pair) for pair in combinations(patients, 2)):
        return None
    fields = ("patient_name", "birth_date", "sex", "issuer")
    values = {name: max((getattr(patient, name) for patient in patients), key=len) for name in fields}
    orders = {record.study_uid: record.accession_number for record in records if record.study_uid}
    study_uid, accession_number = orders.popitem() if len(orders) == 1 else ("", "")
    return replace(patients[0], study_uid=study_uid, accession_number=accession_number, **values)


def _build_query(sop_class: str, patient_id: str) -> Dataset:
    identifier = Dataset()
    if not patient_id.isascii():
        identifier.SpecificCharacterSet = "ISO_IR 192"
    for keyword in _RETURN_KEYS:
        setattr(identifier, keyword, "")
    identifier.PatientID = patient_id
    if sop_class == FIND:
        identifier.QueryRetrieveLevel = "STUDY"
    else:
        step = Dataset()
        step.Modality = step.ScheduledProcedureStepStartDate = ""
        identifier.ScheduledProcedureStepSequence = [step]
    return identifier


def _build_record(match: Dataset, date: datetime.date, settings: Settings) -> PatientRecord:
    keywords = "PatientID", "PatientName", "PatientBirthDate", "PatientSex"
    record = PatientRecord(*(get_text(match, keyword) for keyword in keywords))
    record = replace(record, issuer=read_issuer(match))
    modalities = *settings.retrieval.modalities, "OT"
    for step in get_items([match], _STEPS):
        if get_text(step, _STEP_DATE) == f"{date:%Y%m%d}" and get_text(step, "Modality") in modalities:
            study_uid, accession_number = (
                get_text(match, "StudyInstanceUID"),
                get_text(match, "AccessionNumber"),
            )
            return replace(record, study_uid=study_uid, accession_number=accession_number)
    return record
