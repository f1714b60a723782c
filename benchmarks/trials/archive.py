"""The PACS of a trial, which records what it receives."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator

from pydicom import Dataset
from pynetdicom import build_context, evt

from ophtha_daemon.demo.pacs import DemoPacs
from ophtha_daemon.dicom.image_type import PHOTOGRAPHY
from ophtha_daemon.dicom.query import FIND

_PENDING = 0xFF00


class Archive(DemoPacs):
    """Records the received reports and the images that they reference, by patient ID."""

    def __init__(self, port: int = 0) -> None:
        super().__init__(port=port)
        self.reports: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self.cited: dict[str, set[str]] = defaultdict(set)
        self.store_count = 0
        self.get_status: Callable[[], int] = lambda: 0

    def handle_store(self, event: evt.Event) -> int:
        if status := self.get_status():
            return status
        report = event.dataset
        self.store_count += 1
        self.reports[report.PatientID].add((report.Modality, report.SOPInstanceUID))
        if report.Modality == "SR":
            self.cited[report.PatientID].update(
                image.ReferencedSOPInstanceUID
                for study in report.CurrentRequestedProcedureEvidenceSequence
                for series in study.ReferencedSeriesSequence
                for image in series.ReferencedSOPSequence
            )
        return 0


class ImageArchive(Archive):
    """Also stores images, and confirms every patient ID by C-FIND."""

    def __init__(self) -> None:
        self.pixel_digests: dict[str, dict[str, str]] = defaultdict(dict)
        """By patient ID and SOP Instance UID."""
        self.arrival_indexes: dict[str, int] = {}
        """The order in which the SOP Instance UIDs were first stored."""
        self.verified_uids: set[str] = set()
        self.image_store_count = 0
        super().__init__()
        self._entity._servers[0].bind(evt.EVT_C_FIND, self._handle_find)

    def get_contexts(self) -> list:
        return [*super().get_contexts(), *map(build_context, (FIND, *PHOTOGRAPHY))]

    def handle_store(self, event: evt.Event) -> int:
        dataset = event.dataset
        uid = dataset.SOPInstanceUID
        self.arrival_indexes.setdefault(uid, len(self.arrival_indexes))
        if dataset.get("VerificationFlag") == "VERIFIED":
            self.verified_uids.add(uid)
        if "PixelData" not in dataset:
            return super().handle_store(event)
        self.image_store_count += 1
        self.pixel_digests[dataset.PatientID][uid] = compute_digest(dataset.PixelData)
        return 0

    def _handle_find(self, event: evt.Event) -> Iterator[tuple[int, Dataset]]:
        match = Dataset()
        match.PatientID, match.PatientName = event.identifier.PatientID, "Phantom^Example"
        yield _PENDING, match


def compute_digest(pixel_data: bytes) -> str:
    return hashlib.sha256(pixel_data).hexdigest()
