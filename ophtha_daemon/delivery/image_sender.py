"""Storage of the images from watched directories in one DICOM destination. A repeated send is harmless."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path

from pydicom import Dataset, dcmread
from pydicom.uid import ExplicitVRLittleEndian
from pynetdicom import build_context

from ophtha_daemon.core.processes import format_exception_location, run_polling_loop
from ophtha_daemon.core.settings import Peer, WebDestination
from ophtha_daemon.delivery.dicomweb import open_dicomweb
from ophtha_daemon.delivery.dimse import DimseChannel
from ophtha_daemon.delivery.transport import RejectedError
from ophtha_daemon.dicom import client
from ophtha_daemon.dicom.client import PeerUnavailableError
from ophtha_daemon.dicom.header import Header, try_read_header
from ophtha_daemon.dicom.pixels import read_stored_values, run_isolated
from ophtha_daemon.store import audit, image_outbox, image_removals, outbox
from ophtha_daemon.store.database import record_event
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Instance

log = logging.getLogger(__name__)

_BATCH_SIZE = 48
"""Images per association. A hold or a more urgent exam takes effect between batches."""
_POLL_INTERVAL_SECONDS = 0.5
_POLL_INTERVAL_FACTOR = 20
"""With a large backlog of unreleased exams, idle polling takes at most one part in this many of the time."""


class ImageSender:
    def __init__(self, home: Home, destination: Peer | WebDestination) -> None:
        self._home, self._destination, self._name = home, destination, destination.name
        self._failure_counts = Counter[int]()
        self._retry_times: dict[int, float] = {}
        """By exam ID. A restart retries every exam immediately."""
        self._connection_failure_count = 0

    def run(self, stop: threading.Event) -> None:
        def run_step() -> bool:
            started_at = time.thread_time()
            if not self.deliver_batch():
                stop.wait(
                    max(_POLL_INTERVAL_SECONDS, _POLL_INTERVAL_FACTOR * (time.thread_time() - started_at))
                )
            elif self._connection_failure_count:
                stop.wait(self._home.settings.delivery.compute_backoff(self._connection_failure_count))
            return True

        run_polling_loop(run_step, stop)

    def deliver_batch(self) -> bool:
        """Send up to `_BATCH_SIZE` images of the most urgent exam. Return False if none was due."""
        with self._home.database.begin_read() as session:
            for exam_id in image_outbox.list_due_exam_ids(session, self._home.settings, self._name):
                is_due = self._retry_times.get(exam_id, 0) <= time.monotonic()
                if is_due and (
                    images := image_outbox.list_due_images(session, self._name, exam_id, _BATCH_SIZE)
                ):
                    break
            else:
                return False
        errors = self._send_images(exam_id, images)
        finished_ids = [image_id for image_id, error_message in errors.items() if not error_message]
        failures = {image_id: error_message for image_id, error_message in errors.items() if error_message}
        with self._home.database.begin_write() as session:
            image_outbox.delete_deliveries(session, self._name, finished_ids)
            for image_id, error_message in failures.items():
                image_outbox.record_error(session, self._name, image_id, error_message)
            if finished_ids:
                image_removals.delete_image_removals(session, self._name, finished_ids)
                details = {"images": finished_ids, "destination": self._name}
                record_event(session, "store images", details, author=audit.DAEMON, exam=exam_id)
        if failures:
            *_, error_message = failures.values()
            log.warning("images of exam %s not stored in %s: %s", exam_id, self._name, error_message)
            self._failure_counts[exam_id] += 1
            delay_seconds = self._home.settings.delivery.compute_backoff(self._failure_counts[exam_id])
            self._retry_times[exam_id] = time.monotonic() + delay_seconds
        outbox.create_notifier(self._home.spool).notify_waiters()
        return True

    def _send_images(self, exam_id: int, images: Sequence[Instance]) -> dict[int, str]:
        """Return an error message, or "" if nothing is left to do, for each image that was attempted."""
        headers, errors = {}, {}
        for image in images:
            if header := try_read_header(self._home.spool.get_path(image.file or "")):
                headers[image.id] = header
            else:  # It would otherwise block the exam's reports permanently.
                log.warning(
                    "image %s not stored in %s: its file is lost from the spool", image.id, self._name
                )
                errors[image.id] = ""
        if not headers:
            return errors
        try:
            with self._open_channel(list(headers.values())) as store_image:
                with self._home.database.begin_write() as session:
                    image_removals.record_transmission(session, exam_id, self._name, headers.keys())
                for image_id, header in headers.items():
                    errors[image_id] = _try_store(store_image, header)
            self._connection_failure_count = 0
        except PeerUnavailableError as error:
            self._connection_failure_count += 1
            errors |= {image_id: str(error) for image_id in headers if image_id not in errors}
        return errors

    @contextmanager
    def _open_channel(self, headers: Sequence[Header]) -> Iterator[Callable[[Header], None]]:
        home, peer = self._home, self._destination
        if not isinstance(peer, Peer):
            with open_dicomweb(home, peer) as web_channel:
                yield lambda header: web_channel.store_report(_read_image(header))
            return
        encodings = set(map(_get_encoding, headers))
        contexts = client.build_default_contexts(*{sop_class for sop_class, _ in encodings})
        contexts += [
            build_context(*encoding) for encoding in encodings if encoding[1] not in client.DEFAULT_SYNTAXES
        ]
        timeout = home.settings.delivery.timeout_seconds
        with client.open_association(home.settings, home.directory, peer, contexts, timeout) as association:
            yield partial(_store_by_dimse, DimseChannel(home, peer, association))


def _try_store(store_image: Callable[[Header], None], header: Header) -> str:
    try:
        store_image(header)
    except RejectedError as error:
        return str(error)
    except PeerUnavailableError:
        raise
    except Exception as error:
        return f"it cannot be encoded for this destination: {format_exception_location(error)}"
    return ""


def _store_by_dimse(channel: DimseChannel, header: Header) -> None:
    """Decompress the image if the peer does not accept its transfer syntax."""
    accepted = {
        (item.abstract_syntax, item.transfer_syntax[0]) for item in channel.association.accepted_contexts
    }
    if _get_encoding(header) in accepted or not header.dataset.file_meta.TransferSyntaxUID.is_compressed:
        channel.store_report(_read_image(header))
    else:
        channel.store_report(dcmread(BytesIO(run_isolated(partial(_decompress_file, header.path)))))


def _get_encoding(header: Header) -> tuple[str, str]:
    return header.get_text("SOPClassUID"), header.dataset.file_meta.TransferSyntaxUID


def _read_image(header: Header) -> Dataset:
    dataset = dcmread(header.path, force=True)
    dataset.file_meta = header.dataset.file_meta  # It has the transfer syntax even for a legacy export.
    return dataset


def _decompress_file(path: Path) -> bytes:
    dataset, file = dcmread(path), BytesIO()
    values = read_stored_values(path)  # pydicom has no decoder for JPEG Lossless.
    dataset.add_new(
        "PixelData", "OW", values.astype(f"<{values.dtype.kind}{dataset.BitsAllocated // 8}").tobytes()
    )
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    if dataset.SamplesPerPixel == 3:
        dataset.PhotometricInterpretation, dataset.PlanarConfiguration = "RGB", 0
    for keyword in ("ExtendedOffsetTable", "ExtendedOffsetTableLengths"):
        dataset.pop(keyword, None)
    dataset.save_as(file)
    return file.getvalue()
