"""Sign-offs through the real daemon and Orthanc, with the external validators."""

import subprocess
from contextlib import closing

from ophtha_daemon.demo.objects import Study
from ophtha_daemon.demo.pacs import find_free_port
from tests.conftest import find_system_tool
from tests.reports.examples import extract_text, save_datasets
from tests.reports.validators import assert_consistent, assert_valid_objects, assert_valid_templates
from tests.support.harness import DaemonHarness, build_peer, make_photograph
from tests.support.servers import Orthanc, open_private_network, wait_until
from tests.support.signing import list_predecessors, list_values, sign_exam

SIGNER_NAME, FINDING = "Yamada^Taro=山田^太郎", "121071"


def wait_for_revision(orthanc, number):
    """Return the SR and the PDF of revision `number`, once they are the latest in `orthanc`."""

    def find_latest():
        series = [orthanc.find_instances(modality) for modality in ("SR", "DOC")]
        is_complete = all(len(reports) == number for reports in series)
        return is_complete and [max(reports, key=lambda item: item.SeriesNumber) for reports in series]

    return wait_until(find_latest)


def test_a_sign_off_heads_every_later_report_in_orthanc(bundles, tmp_path):
    study, port = Study("P1"), find_free_port()
    images = [study.build_photograph(make_photograph("advanced", eye=eye), eye) for eye in "RL"]
    with open_private_network(), closing(Orthanc(tmp_path / "orthanc", port)) as orthanc:
        harness = DaemonHarness(
            tmp_path / "home", peers=[build_peer(orthanc, "ORTHANC")], listener={"port": port}
        )
        harness.activate_bundles(bundles["glaucoma"])
        with harness.run_daemon("listener", "scheduler", "worker", "sender"):
            orthanc.upload_dataset(images[0])
            first, _ = wait_for_revision(orthanc, 1)
            sign_exam(harness, R="none", name=SIGNER_NAME)
            signed, signed_page = wait_for_revision(orthanc, 2)
            orthanc.upload_dataset(images[1])
            late, late_page = wait_for_revision(orthanc, 3)
            harness.run_command("reprocess", "--study", study.uid)
            repeated, _ = wait_for_revision(orthanc, 4)
            sign_exam(harness, R="none", L="early", name=SIGNER_NAME)
            amended, _ = wait_for_revision(orthanc, 5)
            key_objects = orthanc.find_instances("KO")
        harness.home.database.engine.dispose()

    reports = first, signed, late, repeated, amended
    assert [item.VerificationFlag == "VERIFIED" for item in reports] == [False, True, False, False, True]
    assert [list_values(item, FINDING)[0] for item in reports] == ["ADVANCED", *["NONE"] * 4]
    assert signed.VerifyingObserverSequence[0].VerifyingObserverName == SIGNER_NAME
    expected_predecessors = [], [first], [], [late], [signed, repeated]
    for report, predecessors in zip(reports, expected_predecessors, strict=True):
        assert set(list_predecessors(report)) == {item.SOPInstanceUID for item in predecessors}
    assert "Conclusion signed by Yamada, Taro / 山田, 太郎" in extract_text(signed_page)
    assert "1 of the exam's 2 images" in extract_text(late_page)
    assert [bool(list_values(item, "NEW-FINDING")) for item in reports[2:]] == [True, True, False]
    assert "山田" not in harness.log_path.read_text()

    paths = save_datasets([*reports, signed_page, late_page, *key_objects], tmp_path)
    assert_valid_objects(paths)
    assert_consistent(paths)
    assert_valid_templates(paths[1:2])
    subprocess.run([find_system_tool("dsrdump"), *paths[:5]], check=True, capture_output=True)
