"""The attributes of an Ophthalmic Photography object that wraps a plain file (PS3.3 A.41, A.42).

Every UID is derived from its inputs, so a file that is wrapped again gets the same UIDs.
"""

import datetime
import hashlib
import json
import uuid
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filereader import data_element_generator
from pydicom.filewriter import write_dataset

from ophtha_daemon.dicom.issuer import write_issuer
from ophtha_daemon.intake.routing import WRAPPED_DEVICE_CODES
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.reports.references import mark_encoded, set_unvalidated
from ophtha_daemon.store.watch_tables import WatchedFile
from ophtha_daemon.watch.path_parsing import parse_frame_position
from ophtha_daemon.watch.patient_lookup import PatientRecord

_ANATOMY_CODES = {Modality.FUNDUS: ("5665001", "SCT", "Retina"), Modality.IVCM: ("28726007", "SCT", "Cornea")}
_DESCRIPTIONS = {Modality.FUNDUS: "Fundus photograph", Modality.IVCM: "Corneal confocal microscopy"}
_UNKNOWN_VALUES = (
    *("StudyTime", "StudyID", "ReferringPhysicianName", "Manufacturer", "PatientOrientation", "DetectorType"),
    *("AcquisitionContextSequence", "PatientEyeMovementCommanded", "HorizontalFieldOfView"),
    *("RefractiveStateSequence", "EmmetropicMagnification", "IntraOcularPressure", "PupilDilated"),
    *("IlluminationTypeCodeSequence", "LightPathFilterTypeStackCodeSequence"),
    *("ImagePathFilterTypeStackCodeSequence", "LensesCodeSequence"),
)
_UTC_SYNCHRONIZATION = "1.2.840.10008.15.1.1"


class _Series(NamedTuple):
    patient: PatientRecord
    date: datetime.date | None
    eye: str | None
    modality: Modality | None
    name: str
    number: int
    device: str


def derive_uid(*parts: object) -> str:
    digest = hashlib.sha256(json.dumps(parts, default=str).encode()).digest()
    return f"2.25.{uuid.UUID(bytes=digest[:16], version=8).int}"


def add_study_uid(patient: PatientRecord, directory: str, date: datetime.date | None) -> PatientRecord:
    """Return `patient` with the worklist's study or, without one, a study for the directory and date."""
    parts = directory, patient.patient_id, patient.issuer, patient.patient_name, patient.birth_date, date
    return replace(patient, study_uid=patient.study_uid or derive_uid("study", *parts))


def build_provisional_patient(file: WatchedFile, study_key: str) -> PatientRecord:
    """The empty patient ID keeps the study apart from every real patient's exams and prior visits."""
    name = f"Unconfirmed ID {file.patient_id}"[:64] if file.patient_id else "Unidentified"
    return PatientRecord("", name, study_uid=derive_uid("provisional", study_key))


def set_attributes(
    dataset: Dataset, file: WatchedFile, patient: PatientRecord, instance_uid: str, device: str
) -> None:
    """Set or replace everything but the pixel data. The object is valid if `file` has all of its fields."""
    position = parse_frame_position(file.path)
    series = _Series(
        patient, file.date, file.eye, file.modality, position.series_name, position.series_number, device
    )
    dataset.pop("IssuerOfPatientIDQualifiersSequence", None)
    for element in _encode_series_attributes(series):
        dataset[element.tag] = element
    dataset.SOPClassUID = (
        uid.OphthalmicPhotography16BitImageStorage
        if dataset.get("BitsAllocated") == 16
        else uid.OphthalmicPhotography8BitImageStorage
    )
    dataset.SOPInstanceUID, dataset.InstanceNumber = instance_uid, position.frame_number
    has_caption = file.has_confocal_format and dataset.get("Rows") != dataset.get("Columns")
    dataset.BurnedInAnnotation = "YES" if has_caption else "NO"
    mark_encoded(dataset)


@lru_cache(maxsize=8)
def _encode_series_attributes(series: _Series) -> tuple[RawDataElement, ...]:
    """Return raw elements, because pydicom takes longer to build and encode them than to decode a frame."""
    buffer = DicomBytesIO()
    buffer.is_little_endian, buffer.is_implicit_VR = True, False
    write_dataset(buffer, _build_series_attributes(series))
    buffer.seek(0)
    elements: Any = data_element_generator(buffer.parent, False, True)  # type: ignore[arg-type]
    return tuple(element._replace(value=element.value or b"") for element in elements)  # None means deferred.


def _build_series_attributes(series: _Series) -> Dataset:
    dataset, patient, date = Dataset(), series.patient, f"{series.date:%Y%m%d}" if series.date else ""
    dataset.SpecificCharacterSet = "ISO_IR 192"
    values: dict[Any, Any] = {
        **dict.fromkeys(_UNKNOWN_VALUES),
        "Modality": "OP",
        "ImageType": ["ORIGINAL", "PRIMARY"],
        "SeriesInstanceUID": derive_uid(
            "series", patient.study_uid, series.eye, series.modality, series.name
        ),
        "SeriesNumber": series.number + 1,
        "ImageLaterality": series.eye,
        **dict.fromkeys(("StudyDate", "ContentDate", "AcquisitionDateTime"), date),
        "ContentTime": "000000",
        "SynchronizationFrameOfReferenceUID": _UTC_SYNCHRONIZATION,
        "SynchronizationTrigger": "NO TRIGGER",
        "AcquisitionTimeSynchronized": "N",
    }
    dataset.update(values)
    for keyword, value in {
        "PatientID": patient.patient_id,
        "PatientName": patient.patient_name,
        "PatientBirthDate": patient.birth_date,
        "PatientSex": patient.sex if patient.sex in ("M", "F", "O") else "",
        "StudyInstanceUID": patient.study_uid,
        "AccessionNumber": patient.accession_number,
        "ManufacturerModelName": series.device,
    }.items():
        set_unvalidated(dataset, keyword, value)
    write_issuer(dataset, patient.issuer)
    if series.modality:
        dataset.SeriesDescription = _DESCRIPTIONS[series.modality]
        dataset.AnatomicRegionSequence = [_build_code_item(*_ANATOMY_CODES[series.modality])]
        dataset.AcquisitionDeviceTypeCodeSequence = [_build_code_item(*WRAPPED_DEVICE_CODES[series.modality])]
    return dataset


def _build_code_item(value: str, scheme: str, meaning: str) -> Dataset:
    item = Dataset()
    item.CodeValue, item.CodingSchemeDesignator, item.CodeMeaning = value, scheme, meaning
    return item
