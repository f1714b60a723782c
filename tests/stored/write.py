"""Archive a home and a model export of this release, for compatibility tests. All images are phantoms.

Run exactly once per release: python -m tests.stored.write
"""

import datetime
import json
import os
import shutil
import tarfile
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import ophtha_daemon
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.demo.phantoms import cornea, retina
from ophtha_daemon.demo.run import train_on_phantoms
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.store import accounts, eye_results, reviews
from ophtha_daemon.store.tables import Role
from tests.support.harness import DaemonHarness, make_noise, make_photograph
from tests.support.signing import sign_exam

PASSWORD = "a stored passphrase"
LISTINGS = (
    "exams list",
    "exams holds",
    "exams show 1",
    "exams show 2",
    "exams show 5",
    "thresholds show demo-fk",
)


def fill_home(harness):
    """Create reported, revised, signed, ungradable, held, skipped and queued records, all unsent."""
    day = datetime.date.today()
    glaucoma, keratitis, disputed = (Study(name, day) for name in ("STORED-1", "STORED-2", "STORED-4"))
    harness.receive_images(glaucoma.build_photograph(make_photograph("advanced"), PatientName="Phantôm^Eins"))
    harness.receive_images(*keratitis.build_confocal_series(cornea.draw_frames(600, 8, range(1, 8))))
    harness.receive_images(
        Study("STORED-3").build_photograph(make_noise()), disputed.build_photograph(make_noise(1))
    )
    harness.run_until_idle()
    harness.run_command("thresholds", "set", "demo-fk", "min_frames=5", "--note", "short exams")
    harness.receive_images(
        glaucoma.build_volume(retina.draw_volume("none", 500), "L", PatientName="Phantôm^Eins")
    )
    harness.run_until_idle()
    harness.receive_images(Study("STORED-8", day).build_photograph(make_photograph("advanced", 8)))
    harness.run_until_idle()
    sign_exam(harness, 5, R="none", note="Physiological cup.")
    harness.run_until_idle()
    harness.receive_images(Study("STORED-5", uid=disputed.uid).build_photograph(make_noise(2)))
    harness.receive_images(
        Study("STORED-6").build_photograph(
            make_noise(3), SOPClassUID="1.2.840.10008.5.1.4.1.1.2", Modality="CT"
        )
    )
    harness.receive_images(Study("STORED-7").build_photograph(make_noise(4)))
    harness.close_exams()


def add_review(harness):
    with harness.home.database.begin_write() as session:
        accounts.add_account(session, "reviewer", Role.REVIEWER, PASSWORD)
        image_ids = eye_results.group_image_ids_by_eye(session, 2)["R"]
        marks = [(image_id, 1) for image_id in image_ids[1:]]
        reviews.add_review(
            session, 2, reviews.Diagnosis("R", Outcome.POSITIVE, image_ids, None, True, marks), "reviewer"
        )


def strip_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    os.environ.update(SUDO_USER="ophtha", TZ="UTC")
    time.tzset()
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "stored")
        harness = DaemonHarness(
            directory / "home",
            peers=[{"ae_title": "PACS", "host": "127.0.0.1", "port": 104}],
            hl7=[{"host": "127.0.0.1", "port": 2575}],
        )
        with train_on_phantoms(harness.home, Path(temporary_directory, "archive")):
            pass
        fill_home(harness)
        add_review(harness)
        shutil.rmtree(harness.home.directory / "cache")
        printed = {command: harness.run_json(*command.split()) for command in LISTINGS}
        (directory / "printed.json").write_text(json.dumps(printed))
        os.chdir(directory)  # Keeps absolute paths out of the audit trail, which records arguments verbatim.
        harness.run_command("models", "export", "demo-fk", "model.zip")
        harness.home.database.engine.dispose()
        with tarfile.open(Path(__file__).with_name(f"{ophtha_daemon.__version__}.tar.xz"), "x:xz") as archive:
            archive.add(directory, ".", filter=strip_owner)


if __name__ == "__main__":
    main()
