"""Half-written, changed, renamed and copied files are neither lost nor doubled."""

import mmap
import os
import shutil
import threading
import time
from io import BytesIO
from unittest.mock import Mock

import numpy as np
import pytest

from ophtha_daemon.demo.objects import Study
from ophtha_daemon.intake.transfers import close_idle_exams
from ophtha_daemon.monitoring.endpoints import list_health_errors
from ophtha_daemon.monitoring.watch_status import check_watched_directory
from ophtha_daemon.store.tables import InstanceState
from ophtha_daemon.watch import scanning
from ophtha_daemon.watch.open_exams import list_unscanned_exam_ids
from ophtha_daemon.watch.watcher import Watcher
from tests.support import encodings
from tests.support.exam_lifecycle import build_frame, shift_timestamps_back
from tests.support.harness import make_noise
from tests.support.servers import wait_until
from tests.watch.support import TODAY, VISIT, encode_image

PIXELS = make_noise(9, (64, 64))
BITMAP = encode_image(PIXELS)


def get_directory_status(site):
    return site.harness.run_json("status")["watch"][0]


def list_uids(site):
    return [image.sop_instance_uid for image in site.list_images()]


def encode_dataset(dataset):
    dataset.save_as(file := BytesIO(), enforce_file_format=True)
    return file.getvalue()


def test_restart_reads_no_known_file_and_changes_none(make_site, database, monkeypatch):
    site = make_site(watch={"modality": "ivcm"}, database=database)
    paths = site.write_frames()
    os.utime(paths[0], (0, 0))
    os.utime(paths[1], (2**32, 2**32))  # The server's clock is irrelevant.
    before = [(path.read_bytes(), path.stat().st_ctime_ns) for path in paths]
    site.poll_directory()
    assert len(uids := list_uids(site)) == 3
    site.restart_watcher()
    monkeypatch.delattr(scanning.Scanner, "copy_file")
    site.poll_directory()
    assert (list_uids(site), get_directory_status(site)["waiting"]) == (uids, 0)
    assert [(path.read_bytes(), path.stat().st_ctime_ns) for path in paths] == before


def test_remount_renames_and_copies_add_no_image(site):
    paths = site.write_frames()
    site.write_file("dicom/IM1", build_frame("D1"))
    site.poll_directory()
    uids, original = list_uids(site), site.directory.rename(site.directory.with_name("unmounted"))
    shutil.copytree(original, site.directory, copy_function=shutil.copy)  # New inodes and times.
    site.poll_directory()
    paths[0].rename(paths[0].with_name("renamed.bmp"))
    (site.directory / "dicom").rename(site.directory / "done")
    site.poll_directory()
    paths[0].parent.rename(paths[0].parent.with_name("Right"))
    site.poll_directory()
    assert site.get_skip_reasons() == {}
    shutil.copytree(site.directory / "12345", site.directory / "backup/12345")
    shutil.copy(site.directory / "done/IM1", site.directory / "done/IM2")
    site.write_file(f"12345/{TODAY}/Right/frame2 - Copy.png", make_noise(2, (32, 32)))
    site.restart_watcher()
    site.poll_directory()
    assert (list_uids(site), site.list_held()) == (uids, [])
    assert list(site.get_skip_reasons().values()) == ["a copy of a file that was received before"] * 5


def test_identical_frames_of_a_series_or_of_another_patient_are_kept(site):
    for name in (f"{VISIT}/frame1.bmp", f"{VISIT}/frame2.bmp", f"777/{TODAY}/OD/frame1.bmp"):
        site.write_file(name, BITMAP)
    site.poll_directory()
    assert [exam["images"] for exam in site.harness.list_exams()] == [2, 1]


def test_changed_file_replaces_its_image_and_can_be_restored(site):
    for pixels in (PIXELS, PIXELS[::-1], PIXELS):
        site.write_file(f"{VISIT}/frame1.png", pixels)
        site.poll_directory()
        (dataset,) = site.read_images()
        assert np.array_equal(dataset.pixel_array, pixels)
    uids = list_uids(site)
    site.write_file(f"{VISIT}/frame1.png", PIXELS, compress_level=0)
    site.poll_directory()
    assert (list_uids(site), len(site.list_images(InstanceState.SUPERSEDED))) == (uids, 1)


def test_overwrite_that_is_locked_at_first_is_received(site, monkeypatch):
    site.write_frames(numbers=[1])
    site.poll_directory()
    site.restart_watcher(stall_seconds=3600)
    site.write_file(f"{VISIT}/frame1.bmp", BITMAP)
    with monkeypatch.context() as patch:
        patch.setattr(scanning, "_open_file", Mock(side_effect=PermissionError))
        site.watcher.poll_directory()
    site.poll_until(lambda: np.array_equal(site.read_images()[0].pixel_array, PIXELS))


def test_reused_name_outside_the_pattern_replaces_nothing(site):
    for seed in (1, 2):
        site.write_file("capture.bmp", np.vstack([np.zeros((4, 32), np.uint8), make_noise(seed, (32, 32))]))
        site.poll_directory()
    assert [len(group["files"]) for group in site.list_held()] == [2]


INCOMPLETE_FILES = {
    "frame9.bmp": (BITMAP, BITMAP[:3000]),
    "preallocated9.bmp": (BITMAP, BITMAP[:3000].ljust(len(BITMAP), b"\0")),
    "empty9.bmp": (BITMAP, b""),
    "native": (data := encode_dataset(build_frame("12345")), data[:-5000]),
    "preallocated.dcm": (data, data[:-5000] + bytes(5000)),
    "jpeg.dcm": (data := encode_dataset(encodings.encode_jpeg(build_frame("12345"))), data[:-5000]),
}


@pytest.mark.parametrize("name", INCOMPLETE_FILES)
@pytest.mark.parametrize("is_stalled", [False, True])
def test_incomplete_file_is_replaced_by_its_completion(site, name, is_stalled):
    complete, partial = INCOMPLETE_FILES[name]
    site.restart_watcher(stall_seconds=0 if is_stalled else 3600)
    site.write_file(f"{VISIT}/{name}", partial)
    site.watcher.poll_directory()
    listing = site.harness.run_json("exams", "list")
    assert len(listing["exams"] + listing["skipped"]) == is_stalled
    site.write_file(f"{VISIT}/{name}", complete)
    site.poll_directory()
    (dataset,), listing = site.read_images(), site.harness.run_json("exams", "list")
    assert dataset.pixel_array[[0, -1]].any(axis=1).all()
    assert listing["held"] == listing["comparing"] == []
    assert not any(row.unread_cause for row in site.list_images(InstanceState.SKIPPED))


def test_preallocated_file_is_read_again_although_no_time_changes(site, monkeypatch):
    monkeypatch.setattr(scanning, "_get_signature", lambda status: (status.st_size, 1, 1))
    path = site.write_file(f"{VISIT}/frame1.bmp", BITMAP[:3000].ljust(len(BITMAP), b"\0"))
    site.poll_directory()
    site.restart_watcher()
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        content[:] = BITMAP
    site.poll_until(lambda: np.array_equal(site.read_images()[0].pixel_array, PIXELS))
    assert len(site.list_images()) == 1


@pytest.mark.parametrize("name", ["frame4.bmp.part", ".frame4.bmp.Xa81Qz", "frame4.bmp"])
@pytest.mark.parametrize("directory", [VISIT, "unmatched"])
def test_exam_stays_open_while_a_file_is_copied(make_site, name, directory):
    site = make_site(watch={"modality": "ivcm", "stall_seconds": 3600}, grouping={"quiet_seconds": 30})
    site.write_frames(directory)
    site.poll_directory()
    shift_timestamps_back(site.harness, seconds=31)
    name = "frame4.bmp" if directory != VISIT else name  # Without a patient, the name identifies the series.
    path = site.write_file(f"{directory}/{name}", BITMAP[:3000])
    assert close_idle_exams(site.home, list_unscanned_exam_ids(site.home, 0)) == 0  # As after a restart.
    site.watcher.poll_directory()
    assert close_idle_exams(site.home) == 0
    path.write_bytes(BITMAP)
    path.rename(path.with_name("frame4.bmp"))
    site.poll_directory()
    shift_timestamps_back(site.harness, seconds=31)
    site.poll_directory()
    assert close_idle_exams(site.home, list_unscanned_exam_ids(site.home, 0)) == 1
    assert [dataset.InstanceNumber for dataset in site.read_images()] == [1, 2, 3, 4]
    assert site.get_skip_reasons() == {}


def test_partial_dicom_file_keeps_only_its_patients_exam_open(make_site):
    site, study = make_site(watch={"stall_seconds": 3600}, grouping={"quiet_seconds": 30}), Study("A")
    site.write_file("1", build_frame(study))
    site.write_file("2", build_frame("B"))
    site.poll_directory()
    shift_timestamps_back(site.harness, seconds=31)
    site.write_file("3", encode_dataset(build_frame(study))[:-5000])
    site.watcher.poll_directory()
    close_idle_exams(site.home)
    assert [exam["state"] for exam in site.harness.list_exams()] == ["receiving", "waiting"]


def test_system_files_are_ignored_and_others_are_listed(site, tmp_path):
    for name in (
        "Thumbs.db",
        ".DS_Store",
        "._frame1.bmp",
        "desktop.ini",
        "$RECYCLE.BIN/1.bmp",
        "@eaDir/1.bmp",
    ):
        site.write_file(f"{VISIT}/{name}", BITMAP)
    site.write_file(f"{VISIT}/notes.txt", b"BMI 22")
    site.write_file(os.fsdecode(b"\xfc.xml"), b"<a/>")
    (tmp_path / "outside.bmp").write_bytes(BITMAP)
    (site.directory / "link.bmp").symlink_to(tmp_path / "outside.bmp")
    os.mkfifo(site.directory / "fifo.bmp")
    site.poll_directory()
    assert site.get_skip_reasons().keys() == {f"{VISIT}/notes.txt", "\ufffd.xml", "link.bmp", "fifo.bmp"}
    assert (site.list_images(), len(site.harness.list_skipped())) == ([], 4)


def test_missing_share_and_bare_mount_point_are_reported(site):
    site.write_frames()
    site.poll_directory()
    original = site.directory.rename(site.directory.with_name("unmounted"))
    for expected in ("No such file", "an empty directory has replaced it"):
        site.poll_directory()
        assert expected in get_directory_status(site)["error"]
        assert expected in site.harness.run_command("status")
        assert expected in list_health_errors(site.home)[0]
        grade, message = next(check_watched_directory(site.home, site.home.settings.watch[0]))
        assert (grade, expected in message) == ("FAILED", True)
        site.directory.mkdir(exist_ok=True)
    original.rename(site.directory)
    shutil.rmtree(site.directory / "12345")  # A user may empty the share itself.
    site.poll_directory()
    assert get_directory_status(site)["error"] is None
    shift_timestamps_back(site.harness, minutes=3)
    assert "not being scanned" in get_directory_status(site)["error"]


def test_hung_share_delays_no_other_and_no_stop(make_harness, tmp_path, monkeypatch):
    entries = [{"directory": str(tmp_path / name), "stable_seconds": 0} for name in ("hung", "working")]
    harness, stop, unblock = make_harness(watch=entries), threading.Event(), threading.Event()
    (tmp_path / "working").mkdir()
    build_frame("A").save_as(tmp_path / "working/1.dcm", enforce_file_format=True)
    check_directory = scanning.check_directory

    def block_on_hung_share(directory, inode):
        if directory.endswith("hung"):
            unblock.wait()
        return check_directory(directory, inode)

    monkeypatch.setattr(scanning, "check_directory", block_on_hung_share)
    monkeypatch.setattr("ophtha_daemon.watch.watcher._STOP_SECONDS", 0.1)
    (thread := threading.Thread(target=Watcher(harness.home).run, args=(stop,))).start()
    try:
        wait_until(harness.list_exams, 60)
    finally:
        stop.set()
        thread.join()
        unblock.set()


def test_quick_scan_lists_only_changed_subdirectories(site, monkeypatch):
    for patient in range(5):
        site.write_file(f"{patient}/a/notes.txt", b"text")
    scanner, listed, scandir = scanning.Scanner(str(site.directory), site.home.directory), [], os.scandir
    assert len(scanner.scan_changes(())) == 5
    scanner._next_full_scan_at = time.monotonic() + 3600
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    os.utime(site.write_file("3/a/new.txt", b"text").parent, (1, 1))
    assert (list(scanner.scan_changes(())), listed) == (["3/a/new.txt"], [f"{site.directory}/3/a"])
