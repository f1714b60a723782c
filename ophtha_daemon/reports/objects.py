"""Conversion of a `Report` to DICOM objects for each study that contributed an image."""

from collections.abc import Sequence

from highdicom.coding_schemes import CodingSchemeIdentificationItem
from pydicom import Dataset, FileMetaDataset, uid

from ophtha_daemon import __version__
from ophtha_daemon.core.results import MANUFACTURER, ImageReference
from ophtha_daemon.reports import codes, content_items, content_trees
from ophtha_daemon.reports.content import Report
from ophtha_daemon.reports.pdf.page import draw_page
from ophtha_daemon.reports.references import build_study_references, set_references
from ophtha_daemon.reports.sign_off_items import build_verifying_observer
from ophtha_daemon.reports.study import StudyContext
from ophtha_daemon.reports.summary import Summary, summarise_report

# Viewers sort by series number: reports follow the images, in revision order.
_FIRST_SERIES_NUMBER = 9000
_MODALITIES = ("DOC", "SR", "KO")


def build_objects(report: Report) -> list[Dataset]:
    """Return, per study, the SR, a key object selection if the study has flagged images, and the PDF.

    The SR content is also valid as Comprehensive SR or Enhanced SR, which a destination may require.
    """
    summary = summarise_report(report)
    instances = summary.evidence.instances
    flagged = [image for eye in summary.eyes for flag in eye.key_images for image in flag.references]
    flagged = [image for image in flagged if image.sop_instance_uid in instances]
    cited = build_study_references(instances.values())
    objects = []
    for study_uid, headers in summary.evidence.studies.items():
        study = StudyContext.from_headers(headers)
        objects.append(_build_sr(summary, study, cited))
        if images := [image for image in flagged if instances[image.sop_instance_uid].study_uid == study_uid]:
            objects.append(_build_key_objects(summary, study, images))
        objects.append(_build_pdf(summary, study))
    return objects


def _build_sr(summary: Summary, study: StudyContext, cited: Sequence[Dataset]) -> Dataset:
    document = _build_document(summary, study, uid.Comprehensive3DSRStorage, "SR", "report")
    document.update(content_trees.build_report_content(summary, study.uid))
    document.CompletionFlag = "COMPLETE"
    report = summary.report
    document.VerificationFlag = _get_verification_flag(report)
    document.PreliminaryFlag = "FINAL" if report.is_verified else "PRELIMINARY"
    if report.is_verified and report.sign_off:
        observer = build_verifying_observer(report.sign_off, report.organisation, study)
        document.VerifyingObserverSequence = [observer]
    document.PerformedProcedureCodeSequence = []
    document.ReferencedPerformedProcedureStepSequence = []
    document.CodingSchemeIdentificationSequence = [
        CodingSchemeIdentificationItem(codes.SCHEME, name="Ophtha", responsible_organization=MANUFACTURER)
    ]
    if current := [item for item in cited if item.StudyInstanceUID == study.uid]:
        document.CurrentRequestedProcedureEvidenceSequence = current
    if others := [item for item in cited if item.StudyInstanceUID != study.uid]:
        document.PertinentOtherEvidenceSequence = others
    if (replaced := report.replaces) and replaced.reports:
        document.PredecessorDocumentsSequence = build_study_references(replaced.reports)
    return study.apply_to(document)


def _build_key_objects(summary: Summary, study: StudyContext, images: Sequence[ImageReference]) -> Dataset:
    document = _build_document(summary, study, uid.KeyObjectSelectionDocumentStorage, "KO", "key images")
    document.update(content_trees.build_key_object_content(summary, images))
    document.ReferencedPerformedProcedureStepSequence = []
    instances = dict.fromkeys(summary.evidence.instances[image.sop_instance_uid] for image in images)
    document.CurrentRequestedProcedureEvidenceSequence = build_study_references(instances)
    return study.apply_to(document)


def _build_pdf(summary: Summary, study: StudyContext) -> Dataset:
    document = _build_document(summary, study, uid.EncapsulatedPDFStorage, "DOC", "PDF report")
    page = draw_page(summary, study)
    document.EncapsulatedDocument = page + b"\0" * (len(page) % 2)
    document.EncapsulatedDocumentLength = len(page)
    document.MIMETypeOfEncapsulatedDocument = "application/pdf"
    document.DocumentTitle = summary.format_title("report")
    document.ConceptNameCodeSequence = [content_items.get_concept(codes.MEASUREMENT_REPORT)]
    document.VerificationFlag = _get_verification_flag(summary.report)
    document.BurnedInAnnotation = "YES"
    document.ConversionType = "WSD"
    document.AcquisitionDateTime = f"{summary.report.date:%Y%m%d}" if summary.report.date else ""
    if instances := summary.evidence.instances:
        set_references(document, "SourceInstanceSequence", instances.values())
    return study.apply_to(document)


def _get_verification_flag(report: Report) -> str:
    return "VERIFIED" if report.is_verified else "UNVERIFIED"


def _build_document(
    summary: Summary, study: StudyContext, sop_class: uid.UID, modality: str, title: str
) -> Dataset:
    """Create an instance in a new series, without patient or study attributes.

    highdicom's `SOPClass` is unsuitable: it rejects many values that devices write, fails after a backward
    clock step during the analysis, and loads the tables of the entire standard.
    """
    report = summary.report
    document = Dataset()
    document.SOPClassUID, document.SOPInstanceUID = sop_class, uid.generate_uid(prefix=None)
    document.InstanceNumber = report.revision
    document.Modality, document.SeriesInstanceUID = modality, uid.generate_uid(prefix=None)
    document.SeriesNumber = _FIRST_SERIES_NUMBER + 10 * report.revision + _MODALITIES.index(modality)
    document.SeriesDescription = summary.format_title(title)
    document.Manufacturer = document.ManufacturerModelName = MANUFACTURER
    document.SoftwareVersions = __version__
    # TimezoneOffsetFromUTC applies to every time in the object. Without it, times are local.
    created = report.created_at.astimezone(study.time_zone)
    document.InstanceCreationDate = document.SeriesDate = document.ContentDate = f"{created:%Y%m%d}"
    document.InstanceCreationTime = document.SeriesTime = document.ContentTime = f"{created:%H%M%S}"
    document.file_meta = meta = FileMetaDataset()
    meta.MediaStorageSOPClassUID, meta.MediaStorageSOPInstanceUID = sop_class, document.SOPInstanceUID
    meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return document
