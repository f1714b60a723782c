"""A home that `ophtha init --watch` created, with ordinary file names."""

from typer.testing import CliRunner

from ophtha_daemon.cli import app
from ophtha_daemon.store.home import SETTINGS_FILE
from tests.support.exam_lifecycle import make_frames
from tests.support.harness import DaemonHarness, make_photograph
from tests.support.record_peers import Hl7Receiver, assert_valid_message, get_field
from tests.watch.support import TODAY, WatchedSite


def test_trusted_default_pattern_reaches_the_record(tmp_path, bundles, start_server):
    receiver, home, share = start_server(Hl7Receiver()), tmp_path / "home", tmp_path / "share"
    share.mkdir()
    options = "--demonstration", "--watch", str(share), "--hl7", "{host}:{port}".format_map(receiver.settings)
    assert CliRunner().invoke(app, ["--home", str(home), "init", *options]).exit_code == 0
    text = (home / SETTINGS_FILE).read_text().replace("[[watch]]", "[[watch]]\ntrusted = true")
    (home / SETTINGS_FILE).write_text(f"{text}\n[grouping]\nquiet_seconds = 0\n")
    site = WatchedSite(DaemonHarness.open_existing(home).activate_bundles(*bundles.values()), share)
    site.restart_watcher(stable_seconds=0)
    first_frame, second_frame = make_frames(2)
    site.write_file(f"P123/{TODAY}/OD/frame1.bmp", first_frame)
    site.write_file(f"P123/{TODAY:%Y%m%d}/R/frame2.bmp", second_frame)
    photograph = site.write_file(f"P124/{TODAY}/L/IMG_0001.JPG", make_photograph(eye="L"), quality=92)
    site.poll_directory()
    assert [(row.patient_id, row.eye, row.modality) for row in site.list_images()] == [
        *[("P123", "R", "ivcm")] * 2,
        ("P124", "L", "fundus"),
    ]
    site.harness.run_until_idle()
    site.deliver_all()
    assert [get_field(text, "PID", 3).split("^")[0] for text in receiver.messages] == ["P123", "P124"]
    for text in receiver.messages:
        assert_valid_message(text)
    (exam,) = site.harness.run_json("analyze", photograph)["exams"]
    assert exam["results"]
