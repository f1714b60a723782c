"""The attributes and routing of an `Instance`, from a complete or partial header."""

from pathlib import Path

from ophtha_daemon.core.settings import Settings
from ophtha_daemon.dicom.header import Header, is_dicom, read_header
from ophtha_daemon.dicom.image_type import ANALYSED_CLASSES
from ophtha_daemon.dicom.issuer import read_issuer
from ophtha_daemon.dicom.partial_header import parse_partial_header
from ophtha_daemon.intake import routing
from ophtha_daemon.intake.identity import build_patient_key, has_real_id
from ophtha_daemon.models.errors import UnreadableImageError
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.store.tables import Instance, UnreadCause

_MAX_FRAME_COUNT = 2**31 - 1  # The range of the database column.
_LAST_TYPE_TAG = 0x00280100
"""BitsAllocated. The attributes that determine the image type and frame count precede it."""


def classify_file(instance: Instance, path: Path, settings: Settings) -> None:
    """Set the attributes and the routing of `instance` from the file at `path`."""
    try:
        header = read_header(path)
    except UnreadableImageError as error:
        apply_routing(instance, routing.Routing(None, error.reason))
    else:
        copy_attributes(instance, header, settings)
        apply_routing(instance, routing.route_object(header, settings, instance.calling_ae))
        if header.has_pixels:
            instance.frame_count = min(header.frame_count, _MAX_FRAME_COUNT)
            if not instance.modality and routing.get_unusable_reason(header, settings.limits):
                is_complete = instance.sop_instance_uid and instance.study_uid and instance.series_uid
                cause = UnreadCause.OVER_LIMIT if is_complete else UnreadCause.UNREADABLE
                classify_unread(instance, header, settings, cause)
        if header.has_pixels or routing.is_vendor_data(header):
            return
    # `analyze` links to files of any type. One named *.dcm counts as damaged DICOM.
    if is_dicom(path) or path.resolve().suffix.lower() == ".dcm":
        classify_unread(instance, parse_partial_header(path), settings, UnreadCause.UNREADABLE)


def classify_unread(instance: Instance, header: Header, settings: Settings, cause: UnreadCause) -> None:
    """Copy the attributes of `header`, which may be partial. Set `cause` unless they rule out evidence."""
    copy_attributes(instance, header, settings)
    instance.unread_cause = instance.unread_modality = None
    if routing.is_vendor_data(header) or header.get_text("SOPClassUID") not in {"", *ANALYSED_CLASSES}:
        return
    has_type = header.has_pixels or max(header.dataset.keys(), default=0) >= _LAST_TYPE_TAG
    route = routing.route_by_type(header, settings, instance.calling_ae)
    if has_type and not route.modality:
        return
    instance.unread_cause, instance.eye = cause, route.eye
    # A confocal frame has the SOP class of a photograph, so only a complete header identifies a photograph.
    if has_type or route.modality is not Modality.FUNDUS:
        instance.unread_modality = route.modality
    instance.frame_count = min(header.frame_count, _MAX_FRAME_COUNT) if has_type else None
    if not instance.study_uid and not has_real_id(instance):
        instance.patient_key = ""


def create_instance(calling_ae: str, uid: str = "", reason: str = "") -> Instance:
    """Return an unsaved row with no patient or study."""
    return Instance(calling_ae=calling_ae, sop_instance_uid=uid, patient_key="", study_uid="", reason=reason)


def apply_routing(instance: Instance, route: routing.Routing) -> None:
    instance.modality, instance.eye, instance.region = route.modality, route.eye, route.region
    instance.reason = route.reason
    instance.unread_cause = instance.unread_modality = None


def copy_attributes(instance: Instance, header: Header, settings: Settings) -> None:
    instance.sop_instance_uid = header.uid or instance.sop_instance_uid
    instance.sop_class_uid = header.get_text("SOPClassUID")
    instance.series_uid = header.get_text("SeriesInstanceUID")
    instance.study_uid = header.get_text("StudyInstanceUID")
    instance.patient_id = header.get_text("PatientID")
    instance.issuer = read_issuer(header.dataset)
    instance.patient_name = header.get_text("PatientName")
    instance.birth_date = header.get_text("PatientBirthDate")
    instance.date = header.exam_date
    instance.taken_at = taken_at.isoformat() if (taken_at := header.taken_at) else ""
    instance.device = header.device
    instance.patient_key = build_patient_key(instance, settings.grouping.placeholder_patient_ids)
