"""Conversion of JPEG, PNG, BMP and TIFF files to DICOM, so that `analyze` uses the daemon's intake."""

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from ophtha_daemon.api.exam_grouping import ExamIdentity
from ophtha_daemon.models.cases import Pixels


def as_dicom(pages: list[Pixels], exam: ExamIdentity, instance_number: int) -> Dataset:
    """Return `pages` as a Secondary Capture object of `exam`. No eye is stated."""
    dataset = build_header(exam, instance_number)
    pixels = np.stack(pages) if len(pages) > 1 else pages[0]
    dataset.set_pixel_data(pixels, "RGB" if pages[0].ndim == 3 else "MONOCHROME2", 8)
    return dataset


def build_header(exam: ExamIdentity, instance_number: int) -> Dataset:
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SpecificCharacterSet = "ISO_IR 192"
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.StudyInstanceUID = uid.generate_uid(entropy_srcs=["study", ascii(exam.key)])
    dataset.SeriesInstanceUID = uid.generate_uid(entropy_srcs=["series", ascii(exam.key)])
    dataset.PatientID, dataset.SeriesNumber, dataset.InstanceNumber = exam.patient_id, 1, instance_number
    return dataset
