"""Time a watched directory: from files to committed rows, and an idle scan of files that are known."""

import datetime
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from sqlalchemy import insert

from benchmarks.speed.measure import Row, measure_seconds
from ophtha_daemon.demo.phantoms import cornea
from ophtha_daemon.store.tables import Instance
from ophtha_daemon.store.watch_tables import WatchedFile
from ophtha_daemon.watch.file_index import FileIndex
from ophtha_daemon.watch.scanning import Scanner, format_signature
from ophtha_daemon.watch.watcher import DirectoryWatcher
from tests.support.exam_lifecycle import count_rows
from tests.support.harness import DaemonHarness

_FRAMES_PER_EXAM = 300


def run_benchmark(work_directory: Path, quick: bool) -> Iterator[Row]:
    for frame_count in (300,) if quick else (300, 3000):
        yield _measure_intake(work_directory / f"intake-{frame_count}", frame_count)
    yield from _measure_scans(work_directory / "scan", 10_000 if quick else 100_000)


def _create_harness(directory: Path) -> DaemonHarness:
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "share").mkdir(parents=True)
    watch = {"directory": str(directory / "share"), "trusted": True, "stable_seconds": 0}
    return DaemonHarness(directory / "home", watch=[watch])


def _build_path(directory: Path, index: int) -> Path:
    patient, frame = divmod(index, _FRAMES_PER_EXAM)
    path = directory / f"share/P{patient}/{datetime.date.today()}/OD/frame{frame}.bmp"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _measure_intake(directory: Path, frame_count: int) -> Row:
    harness, frames = _create_harness(directory), cornea.draw_frames(1, 30)
    paths = [_build_path(directory, index) for index in range(frame_count)]
    for index, path in enumerate(paths):
        Image.fromarray(np.roll(frames[index % 30], index // 30, axis=1)).save(path)
    watcher = DirectoryWatcher(harness.home, harness.home.settings.watch[0])

    def ingest_files() -> None:
        while watcher.poll_directory():
            pass

    def wrap_files() -> None:
        for index, path in enumerate(paths):
            dataset = Dataset()
            dataset.SOPClassUID = uid.OphthalmicPhotography8BitImageStorage
            dataset.set_pixel_data(np.asarray(Image.open(path)), "MONOCHROME2", 8)
            with (directory / f"{index}.dcm").open("wb") as file:
                dataset.save_as(file, enforce_file_format=True)
                file.flush()
                os.fsync(file.fileno())

    seconds = measure_seconds(ingest_files)
    assert count_rows(harness, Instance, Instance.exam_id.is_not(None)) == frame_count
    title, note = f"Watched directory, {frame_count:,} BMP frames", f"{frame_count / seconds:.0f} files/s"
    return Row(title, seconds, "Pillow and pydicom, with fsync", measure_seconds(wrap_files), note=note)


def _measure_scans(directory: Path, file_count: int) -> Iterator[Row]:
    harness = _create_harness(directory)
    home, (watch,) = harness.home, harness.home.settings.watch
    for index in range(file_count):
        _build_path(directory, index).touch()
    scanner = Scanner(watch.directory, home.directory)
    file_index = FileIndex(home, watch, scanner.has_file)
    common = dict.fromkeys(("parent_key", "origin_key", "file_digest", "patient_id"), "")
    common |= {
        "directory": watch.directory,
        "may_be_incomplete": False,
        "created_at": datetime.datetime.now(),
    }
    rows = [
        common
        | {"path": path, "path_key": file_index.compute_key(path), "signature": format_signature(signature)}
        for path, signature in scanner.scan_changes(()).items()
    ]
    with home.database.begin_write() as session:
        session.execute(insert(WatchedFile), rows)

    def list_with_stat() -> None:
        for parent, _, names in os.walk(watch.directory):
            for name in names:
                os.lstat(f"{parent}/{name}")

    baseline = "os.walk with lstat", measure_seconds(list_with_stat)
    watcher = DirectoryWatcher(home, watch)
    yield Row(f"First scan, {file_count:,} known files", measure_seconds(watcher.poll_directory), *baseline)
    yield Row(f"Idle scan, {file_count:,} known files", measure_seconds(watcher.poll_directory, 5), *baseline)
    assert count_rows(harness, Instance) == 0
