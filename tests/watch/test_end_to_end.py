"""Frames and a video are copied slowly while the daemon is killed, and reach a real Orthanc exactly once.

OPHTHA_TEST_FRAME_COUNT=300 runs the full-size trial.
"""

import os
import signal
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
from pydicom import Dataset, uid

from ophtha_daemon.demo.pacs import find_free_port
from ophtha_daemon.demo.phantoms import cornea
from ophtha_daemon.store.tables import Instance, Job
from tests.conftest import skip_or_fail
from tests.integration.test_orthanc import list_reports, save_datasets
from tests.reports.validators import assert_consistent, assert_valid_objects, assert_valid_templates
from tests.support.exam_lifecycle import count_rows
from tests.support.harness import build_peer, get_outcomes
from tests.support.servers import Orthanc, wait_until
from tests.watch.support import PATIENT, TODAY, VISIT, encode_bitmap_video, encode_image

FRAME_COUNT = int(os.environ.get("OPHTHA_TEST_FRAME_COUNT", 24))
IS_FULL_SIZE = FRAME_COUNT >= 300
WORKLIST_PLUGIN = Path("/usr/share/orthanc/plugins/libModalityWorklists.so")


def write_worklist_item(path, modality, study_uid, accession_number):
    (step := Dataset()).update({"Modality": modality, "ScheduledProcedureStepStartDate": f"{TODAY:%Y%m%d}"})
    (item := Dataset()).update({"SpecificCharacterSet": "ISO_IR 100", **PATIENT, "PatientSex": "F"})
    item.StudyInstanceUID, item.AccessionNumber = study_uid, accession_number
    item.ScheduledProcedureStepSequence = [step]
    item.ensure_file_meta()
    item.file_meta.MediaStorageSOPClassUID = item.file_meta.MediaStorageSOPInstanceUID = "2.25.1"
    item.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    item.save_as(path, enforce_file_format=True)


def copy_slowly(path, content, is_preallocated):
    """Write the first half, yield, and write the second half."""
    with path.open("wb", buffering=0) as file:
        if is_preallocated:
            file.truncate(len(content))
        file.write(content[: len(content) // 2])
        yield
        file.write(content[len(content) // 2 :])


def kill_daemon(daemon):
    for process in (psutil.Process(daemon.pid), *psutil.Process(daemon.pid).children(recursive=True))[::-1]:
        if process.is_running():
            process.send_signal(signal.SIGKILL)
    daemon.wait()


def test_slow_copy_with_kills_gives_one_exam_in_orthanc(loopback_only, make_harness, bundles, tmp_path):
    if not WORKLIST_PLUGIN.exists():
        skip_or_fail("Orthanc's worklist plugin is not installed")
    (worklist := tmp_path / "worklist").mkdir()
    write_worklist_item(worklist / "eye.wl", "OP", "2.25.77", "A77")
    write_worklist_item(worklist / "chest.wl", "CT", "2.25.88", "A88")
    (directory := tmp_path / "share" / VISIT).mkdir(parents=True)
    frames = cornea.draw_frames(5000, FRAME_COUNT + 8, range(10, 22 + FRAME_COUNT // 4))
    files = {f"frame{number}.bmp": encode_image(frame) for number, frame in enumerate(frames[:-8], 1)}
    files["frame2.avi"] = encode_bitmap_video(frames[-8:], 24)
    options = {"Plugins": [str(WORKLIST_PLUGIN)], "Worklists": {"Enable": True, "Database": str(worklist)}}
    with closing(Orthanc(tmp_path / "orthanc", port := find_free_port(), **options)) as orthanc:
        harness = make_harness(
            peers=[build_peer(orthanc, "ORTHANC")],
            listener={"port": port},
            grouping={"quiet_seconds": 30 if IS_FULL_SIZE else 2},
            watch=[
                {"directory": str(tmp_path / "share")} | ({} if IS_FULL_SIZE else {"stable_seconds": 0.5})
            ],
        ).activate_bundles(bundles["fk"])
        kill_indices = (
            {FRAME_COUNT // 4, FRAME_COUNT // 2, FRAME_COUNT - 1} if IS_FULL_SIZE else {FRAME_COUNT // 2}
        )
        remaining = enumerate(sorted(files))  # As a file manager copies them: 1, 10, 11, ..., 2.

        def copy_files():
            """Yield whenever the daemon is to be killed, with one file half written."""
            for index, name in remaining:
                for _ in copy_slowly(directory / name, files[name], is_preallocated=index % 2 == 0):
                    time.sleep(0.2 * IS_FULL_SIZE)
                    if index in kill_indices:
                        wait_until(lambda minimum=index // 2: count_rows(harness, Instance) >= minimum)
                        yield True

        kills = copy_files()
        for _ in kill_indices:
            with harness.run_daemon(*(() if IS_FULL_SIZE else ("watcher",))) as daemon:
                assert next(kills)
                kill_daemon(daemon)
        with harness.run_daemon():
            assert list(kills) == []
            wait_until(lambda: [exam["state"] for exam in harness.list_exams()] == ["delivered"], 900)
            wait_until(lambda: len(harness.list_skipped()) == 3 and not count_rows(harness, Job), 600)
            (exam,) = harness.list_exams()
        images, reports = orthanc.find_instances("OP"), list_reports(orthanc)

    assert (exam["images"], exam["revision"], get_outcomes(exam)) == (len(files), 1, {"R": "positive"})
    assert Counter(report.Modality for report in reports) == {"SR": 1, "KO": 1, "DOC": 1}
    images.sort(key=lambda image: (image.NumberOfFrames, image.InstanceNumber))
    assert np.array_equal(
        np.concatenate([image.pixel_array.reshape(-1, 384, 384) for image in images]), frames
    )
    identities = {
        (item.PatientID, str(item.PatientName), item.StudyInstanceUID, item.AccessionNumber)
        for item in images + reports
    }
    assert identities == {("12345", "Müller^Anna", "2.25.77", "A77")}
    (study,) = next(
        report for report in reports if report.Modality == "SR"
    ).CurrentRequestedProcedureEvidenceSequence
    cited = [
        item.ReferencedSOPInstanceUID
        for series in study.ReferencedSeriesSequence
        for item in series.ReferencedSOPSequence
    ]
    assert sorted(cited) == sorted(image.SOPInstanceUID for image in images)
    assert_valid_objects(paths := save_datasets(images + reports, tmp_path))
    assert_consistent(paths)
    if IS_FULL_SIZE:  # PixelMed takes seconds, and other tests cover the templates.
        assert_valid_templates(paths)
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == files
    assert "12345/" not in harness.log_path.read_text() and "Müller" not in harness.log_path.read_text()
