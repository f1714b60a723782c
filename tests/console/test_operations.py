import datetime
import html
import re

import pytest
from sqlalchemy import update

from ophtha_daemon.delivery.sender import DestinationWorker
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.bundle import Bundle
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store.tables import Job, JobState, Mode, Role
from tests.console.clients import create_user_client
from tests.support.harness import build_peer, make_noise, make_photograph
from tests.support.records import add_exams, add_model, add_results

MARKUP = "<script>alert(1)</script>"


def list_admin_actions(harness):
    actions = [event["action"] for event in harness.run_json("audit")["events"] if event["author"] == "admin"]
    return [action for action in actions if not action.startswith(("view", "sign"))]


def test_hold_is_resolved_and_reopened_and_reports_to_remove_are_listed(
    make_harness, database, pacs, bundles
):
    harness = make_harness(database=database, peers=[build_peer(pacs)]).activate_bundles(
        bundles[Task.GLAUCOMA]
    )
    client = create_user_client(harness.home)
    harness.receive_images(Study("P1").build_photograph(make_photograph()))
    harness.run_until_idle()
    DestinationWorker(harness.home, harness.home.settings.peers[0]).deliver_batch()
    harness.receive_images(Study("P1").build_photograph(make_noise(), PatientName=MARKUP))
    page = client.get("/operations").text
    assert "Phantom, P1" in page and html.escape(MARKUP) in page and MARKUP not in page
    reviewer = create_user_client(harness.home, "reviewer", Role.REVIEWER).get("/operations").text
    assert "Hold 1" in reviewer and "/resolve" not in reviewer

    page = client.post("/operations/holds/1/resolve", data={"keep": "new"}).text
    assert harness.run_json("exams", "holds")["holds"] == []
    assert harness.read_reports()[0].SOPInstanceUID in page
    client = create_user_client(harness.home)  # After a restart.
    first, *remaining = re.findall(r'name="report" value="(\d+)"', client.get("/operations").text)
    for confirmed, is_listed in ((remaining, True), (first, False)):
        page = client.post("/operations/outdated-reports/dismiss", data={"report": confirmed}).text
        assert ("Remove these reports" in page) == is_listed
    assert "already" in client.post("/operations/holds/1/resolve", data={"keep": "new"}).json()["detail"]
    assert "Hold 2" in client.post("/operations/holds/1/reopen").text
    assert list_admin_actions(harness) == [
        "resolve hold",
        *["confirm removal from the PACS"] * 2,
        "reopen hold",
    ]


def test_failed_exams_are_requeued_singly_or_together(harness, client):
    harness.receive_images(*(Study(f"P{number}").build_photograph(make_noise(number)) for number in range(3)))
    harness.close_exams()
    with harness.home.database.begin_write() as session:
        session.execute(update(Job).values(state=JobState.FAILED, error="its worker ran out of memory"))
    assert client.get("/operations").text.count("ran out of memory") == 3
    assert "Queued 1 exam." in client.post("/operations/exams/2/reprocess").text
    assert [exam["state"] for exam in harness.list_exams()] == ["failed", "waiting", "failed"]
    assert "Queued 2 exams." in client.post("/operations/failed/reprocess").text
    assert list_admin_actions(harness) == ["reprocess"] * 3


def test_old_exams_are_released(make_harness):
    harness = make_harness(backlog={"daily_limit": 0})
    harness.receive_images(
        *(Study("P1", datetime.date(2001, 1, day)).build_photograph(make_noise(day)) for day in (1, 2))
    )
    harness.close_exams()
    assert (
        "Released 1 old exam."
        in create_user_client(harness.home).post("/operations/release", data={"number": 1}).text
    )
    assert [exam["state"] for exam in harness.list_exams()] == ["unreleased", "waiting"]
    assert list_admin_actions(harness) == ["release old exams"]


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/", "forward eye studies to OPHTHA"),
        ("/operations", "ophtha serve"),
        ("/models", "ophtha train fk --reviewed"),
        ("/drift", "nothing to watch"),
        ("/models/compare/fk", "ophtha models shadow"),
    ],
)
def test_pages_of_an_empty_home_display_a_hint(client, path, hint):
    assert hint in client.get(path).text


def test_model_page_lists_limitations_and_only_its_reports(harness, client, bundles, tmp_path):
    source = Bundle.from_directory(bundles[Task.FK])
    card = f"{MARKUP}\n\n![](https://example.invalid/a.png)\n\n| A |\n|---|\n| B |"
    Bundle.write_directory(tmp_path / "bundle", source.manifest, source.load_weights(), card)
    harness.activate_bundles(tmp_path / "bundle")
    (reports := harness.home.directory / "validation").mkdir()
    for name in ("demo-fk-1-held-out", "demo-fk-10-held-out", "demo-fk-1-2-20260101-101010"):
        (reports / f"{name}.html").write_text(name)

    page = client.get("/models/1").text
    assert "synthetic images" in page and "image_auc" in page and "fitted in training" in page
    assert "<td>B</td>" in page and MARKUP not in page and 'src="https' not in page
    (link,) = re.findall(r'href="(/models/1/reports/.*?)"', page)
    report = client.get(link)
    assert "\ndemo-fk-1-held-out\n" in report.text
    assert "script-src 'self';" in report.headers["Content-Security-Policy"]
    assert harness.run_json("audit")["events"][-1]["action"] == "view validation report"
    assert client.get("/models/1/reports/..%2F..%2Fophtha.toml").status_code == 404


def test_comparison_links_to_exams_with_disagreements(harness, client):
    exams = add_exams(harness, 3)
    add_results(harness, add_model(harness, "old"), exams, ["none", "early", "none"])
    add_results(harness, add_model(harness, "new", Mode.SHADOW), exams, ["none"] * 3, Mode.SHADOW)
    assert "/models/compare/glaucoma" in client.get("/models").text
    assert re.findall(r'href="/exams/(\d+)"', client.get("/models/compare/glaucoma").text) == ["2"]
    assert harness.run_json("audit")["events"][-1]["details"] == {"exams": [2]}


def test_drift_is_plotted_and_can_be_accepted(harness, client):
    outcomes = ["none"] * 150 + ["ungradable"] * 50
    add_results(harness, add_model(harness, "grader"), add_exams(harness, 200), outcomes, device=MARKUP)
    page = client.get("/drift").text
    assert "Drifting" in page and MARKUP not in page
    plot = client.get(re.search(r'src="(/drift/.*?)"', page)[1])
    assert plot.headers["Content-Type"] == "image/svg+xml" and "<svg" in plot.text
    assert "Drifting" not in client.post(re.search(r'action="(/drift/.*?)"', page)[1]).text
    assert list_admin_actions(harness) == ["accept drift"]
