"""A watched directory whose roles run synchronously, a PACS that answers queries, and file builders."""

import datetime
import struct
import time

import cv2
import numpy as np
from PIL import Image
from pydicom import Dataset, dcmread
from pynetdicom import ALL_TRANSFER_SYNTAXES, evt
from sqlalchemy import select

from ophtha_daemon.delivery.image_sender import ImageSender
from ophtha_daemon.delivery.sender import DestinationWorker
from ophtha_daemon.delivery.sop_classes import REPORT_CLASSES
from ophtha_daemon.dicom.image_type import PHOTOGRAPHY
from ophtha_daemon.dicom.network import VERIFICATION
from ophtha_daemon.dicom.query import FIND
from ophtha_daemon.store.tables import Instance, InstanceState
from ophtha_daemon.watch.watcher import DirectoryWatcher
from tests.support.harness import make_noise
from tests.support.mock_peers import MockPacs

TODAY = datetime.date.today()
VISIT = f"12345/{TODAY}/OD"
PATIENT = {"PatientID": "12345", "PatientName": "Müller^Anna", "PatientBirthDate": "19600101"}


class QueryPacs(MockPacs):
    """Returns all of `patients` for any query, as a PACS that ignores the key would."""

    def __init__(self, syntaxes=ALL_TRANSFER_SYNTAXES):
        super().__init__(classes=[VERIFICATION, FIND, *REPORT_CLASSES, *PHOTOGRAPHY], syntaxes=syntaxes)
        self.patients, self.queries, self.get_find_status = [PATIENT], [], lambda: 0
        self.bind_handler(evt.EVT_C_FIND, self._handle_find)

    def _handle_find(self, event):
        self.queries.append(event.identifier)
        if status := self.get_find_status():
            yield status, None
            return
        for values in self.patients:
            (match := Dataset()).update({"SpecificCharacterSet": "ISO_IR 192"} | values)
            yield 0xFF00, match

    def list_modalities(self):
        return [dataset.Modality for dataset in self.received]


class WatchedSite:
    def __init__(self, harness, directory):
        self.harness, self.home, self.directory = harness, harness.home, directory
        self.restart_watcher()

    def restart_watcher(self, **changes):
        self.watcher = DirectoryWatcher(self.home, self.home.settings.watch[0].model_copy(update=changes))

    def write_file(self, name, content, **options):
        """`content` is bytes, pixels or a data set."""
        (path := self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif isinstance(content, Dataset):
            content.save_as(path, enforce_file_format=True)
        else:
            Image.fromarray(content).save(path, **options)
        return path

    def write_frames(self, directory=VISIT, numbers=(1, 2, 3)):
        return [self.write_file(f"{directory}/frame{n}.bmp", make_noise(n, (32, 32))) for n in numbers]

    def poll_directory(self):
        """Run a full scan, and ingest every due file."""
        self.watcher._scanner._next_full_scan_at = 0
        while self.watcher.poll_directory():
            pass

    def poll_until(self, condition):
        deadline = time.monotonic() + 20
        while self.poll_directory() or not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def deliver_all(self):
        for destination in self.home.settings.destinations:
            senders = [DestinationWorker(self.home, destination)]
            if destination not in self.home.settings.record_destinations:
                senders.append(ImageSender(self.home, destination))
            while any(sender.deliver_batch() for sender in senders):  # Reports are offered the first turn.
                pass

    def list_images(self, state=InstanceState.IN_EXAM):
        with self.home.database.begin_read() as session:
            return session.scalars(select(Instance).filter_by(state=state).order_by(Instance.id)).all()

    def read_images(self):
        return [dcmread(self.home.spool.get_path(image.file)) for image in self.list_images()]

    def list_held(self):
        return self.harness.run_json("watch", "list")["held"]

    def get_skip_reasons(self):
        return {file["path"]: file["reason"] for file in self.harness.run_json("watch", "list")["skipped"]}


def encode_image(pixels, suffix=".bmp"):
    return cv2.imencode(suffix, pixels)[1].tobytes()


def write_video(path, frames, codec):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*codec), 8, frames[0].shape[::-1])
    for frame in frames:
        writer.write(np.dstack([frame] * 3))
    writer.release()
    return path


def encode_bitmap_video(frames, bit_count=8):
    """Return an uncompressed, bottom-up AVI as Video for Windows writes it. None is a dropped frame."""

    def build_chunk(name, *parts):
        return name + struct.pack("<I", len(data := b"".join(parts))) + data

    rows, columns = frames[0].shape
    size = rows * columns * bit_count // 8
    palette = b"".join(bytes([level] * 3 + [0]) for level in range(256)) * (bit_count == 8)
    main = struct.pack("<14I", 125_000, 0, 0, 0x10, len(frames), 0, 1, size, columns, rows, 0, 0, 0, 0)
    stream = b"vidsDIB " + struct.pack(
        "<10I4H", 0, 0, 0, 1, 8, 0, len(frames), size, 0, 0, 0, 0, columns, rows
    )
    bitmap = struct.pack("<3I2H6I", 40, columns, rows, 1, bit_count, 0, size, 0, 0, len(palette) // 4, 0)
    stream_list = build_chunk(
        b"LIST", b"strl", build_chunk(b"strh", stream), build_chunk(b"strf", bitmap, palette)
    )
    payloads = [b"" if frame is None else frame[::-1].repeat(bit_count // 8).tobytes() for frame in frames]
    offsets = np.cumsum([4, *(8 + len(payload) for payload in payloads)])
    index = (
        b"00db" + struct.pack("<3I", 0x10, *pair) for pair in zip(offsets, map(len, payloads), strict=False)
    )
    return build_chunk(
        b"RIFF",
        b"AVI ",
        build_chunk(b"LIST", b"hdrl", build_chunk(b"avih", main), stream_list),
        build_chunk(b"LIST", b"movi", *(build_chunk(b"00db", payload) for payload in payloads)),
        build_chunk(b"idx1", *index),
    )
