import datetime
import html
import re

import pytest

from ophtha_daemon.console import worklist
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store import eye_results
from ophtha_daemon.store.database import get_current_time
from ophtha_daemon.store.tables import Exam, Instance
from tests.console.clients import create_user_client
from tests.support.harness import make_noise
from tests.support.records import add_exams, add_model, add_results, add_review

MARKUP = "<img src=x onerror=alert(1)>"


def parse_exam_ids(response):
    assert response.status_code == 200
    return [int(number) for number in re.findall(r'data-row href="/exams/(\d+)"', response.text)]


def receive_exam(harness, patient_id, name, **study):
    harness.receive_images(Study(patient_id, **study).build_photograph(make_noise(), PatientName=name))
    harness.close_exams()


def add_reported_exams(harness, *outcomes, keratitis=()):
    """Add one exam per outcome, with IDs from 1. The IDs in `keratitis` get that task."""
    exam_ids = add_exams(harness, len(outcomes))
    add_results(harness, add_model(harness, "grader"), exam_ids, outcomes)
    with harness.home.database.begin_write() as session:
        for exam in (session.get_one(Exam, exam_id) for exam_id in exam_ids):
            exam.task = Task("fk" if exam.id in keratitis else "glaucoma")
            eye_results.update_worklist_fields(session, exam)


def test_pages_are_ordered_by_priority_and_exclude_reviewed_exams(make_harness, database, monkeypatch):
    harness = make_harness(database=database)
    outcomes = (
        "positive",
        "none",
        "indeterminate",
        "early",
        "ungradable",
        "indeterminate",
        "negative",
        "early",
    )
    add_reported_exams(harness, *outcomes, keratitis=(1, 6, 7))
    client = create_user_client(harness.home)
    assert parse_exam_ids(client.get("/")) == [1, 6, 3, 8, 4, 5, 7, 2]
    assert parse_exam_ids(client.get("/?group=urgent")) == [1, 6]
    assert parse_exam_ids(client.get("/?task=fk&order=newest")) == [7, 6, 1]

    add_review(harness, 4, R="none")
    assert parse_exam_ids(reviewed := client.get("/?review=done")) == [4]
    assert "model: early glaucoma" in reviewed.text
    monkeypatch.setattr(worklist, "PAGE_SIZE", 2)
    assert [parse_exam_ids(client.get(f"/?page={page}")) for page in (1, 2, 3, 99)] == [
        [1, 6],
        [3, 8],
        [5, 7],
        [2],
    ]
    assert parse_exam_ids(client.get("/?page=3&review=any")) == [4, 5]


def test_outdated_review_does_not_hide_the_model_result(harness, client):
    add_reported_exams(harness, "advanced")
    add_review(harness, 1, R="none")
    assert re.search("No glaucoma seen.*Not assessed", client.get("/?review=any").text, re.DOTALL)
    with harness.home.database.begin_write() as session:
        late = {
            "state": "in_exam",
            "received_at": get_current_time(session),
            "calling_ae": "",
            "sop_instance_uid": "2",
        }
        session.add(Instance(exam_id=1, eye="R", **late))
        session.get_one(Exam, 1).changed_at = get_current_time(session)
    page = client.get("/?review=any").text
    assert "Moderate or advanced" in page and "Images changed" in page and "No glaucoma seen" not in page


def test_results_of_a_model_that_was_rolled_back_are_marked(harness, client):
    add_reported_exams(harness, "none")
    add_results(harness, add_model(harness, "faulty"), add_exams(harness, 1), ["none"])
    assert "Model withdrawn" not in client.get("/").text
    harness.run_command("models", "rollback")
    rows = client.get("/").text.split("data-row")[1:]
    assert {re.findall(r"/exams/(\d+)", row)[0]: "Model withdrawn" in row for row in rows} == {
        "1": False,
        "2": True,
    }


def test_search_matches_normalised_id_or_name(make_harness, database):
    harness = make_harness(database=database)
    receive_exam(harness, "AB-100", "Fantôme^Alpha")
    receive_exam(harness, "AB_100", "O'Phantom^Beta")
    receive_exam(harness, "7%", "Mokei^Gamma=模型^丙")
    add_review(harness, 1, R="none")
    client = create_user_client(harness.home)
    searches = {
        "ab-100": [1],
        "AB_1": [2],
        " 100 ": [2, 1],
        "%": [3],
        "alpha FANTOME": [1],
        "o\u2019phantom": [2],
    }
    searches |= {"丙模型": [3], "\uff21\uff22\uff0d\uff11": [1], "ophantom": [2]}
    searches |= {"模型": [3], "Alpha\0": [1], "' OR 1=1 --": [], "": [3, 2]}
    assert {
        text: parse_exam_ids(client.post("/search", data={"text": text})) for text in searches
    } == searches


def test_search_is_audited_and_its_text_is_in_no_url_title_or_event(harness, client):
    receive_exam(harness, "SECRET1", "Secret^Name")
    response = client.post("/search", data={"text": "secret"})
    links = re.findall(r'(?:href|action)="(.*?)"', response.text)
    title = re.search("<title>(.*)</title>", response.text)[1]
    assert "secret" not in " ".join((str(response.url), *links, title, harness.run_command("audit"))).lower()
    event = harness.run_json("audit")["events"][-1]
    assert (event["author"], event["action"], event["details"]) == (
        "admin",
        "search worklist",
        {"exams": [1]},
    )
    assert "has ended" in create_user_client(harness.home, "reviewer", app=client.app).get(response.url).text


def test_the_date_filter_counts_today_as_a_day(harness, client):
    for days in (0, 6, 7):
        receive_exam(harness, f"P{days}", "A^B", date=datetime.date.today() - datetime.timedelta(days))
    assert [parse_exam_ids(client.get(f"/?days={days}")) for days in (1, 7, 0)] == [[1], [2, 1], [3, 2, 1]]


def test_header_and_search_text_is_escaped(harness, client):
    receive_exam(harness, MARKUP, f"{MARKUP}^X")
    for response in (client.get("/"), client.post("/search", data={"text": f'">{MARKUP}'})):
        assert MARKUP not in response.text and html.escape(MARKUP) in response.text


@pytest.mark.parametrize("query", ["page=0", "page=x", "group=no", "task=no", f"days={10**12}"])
def test_invalid_query_error_names_the_parameter(client, query):
    response = client.get(f"/?{query}")
    assert response.status_code == 400 and query.partition("=")[0] in response.json()["detail"]


def test_worklist_keyboard_navigation(harness, page):
    receive_exam(harness, "P1", "Quiet^Word")
    receive_exam(harness, "P2", "Other^One")
    page.reload()
    page.keyboard.press("?")
    assert page.get_by_role("dialog").get_by_text("Next and previous exam").is_visible()
    page.keyboard.press("Escape")
    page.keyboard.press("/")
    page.keyboard.type("quiet word\n")  # The Q and W shortcuts are inactive in a text field.
    page.wait_for_url("**search=*")
    assert page.locator("a[data-row]").all_inner_texts() == ["Quiet, Word"]
    with page.expect_navigation():
        page.keyboard.press("w")
    for key in ("j", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    page.wait_for_url("/exams/1")


def test_back_and_forward_show_filters_that_match_the_rows(harness, page):
    add_reported_exams(harness, "none", "early")
    add_review(harness, 1, is_blind=False, R="none")

    def get_state():
        page.wait_for_load_state()
        links = page.locator("a[data-row]").evaluate_all("(links) => links.map((link) => link.pathname)")
        fields = page.locator("[name=review]"), page.get_by_role("searchbox")
        return *(field.input_value() for field in fields), links

    page.reload()
    with page.expect_navigation():
        page.locator("[name=review]").select_option("done")
    for text in ("p2", "p1"):
        with page.expect_navigation():
            page.get_by_role("searchbox").fill(text)
            page.keyboard.press("Enter")
    expected = [
        ("open", "", ["/exams/2"]),
        ("done", "", ["/exams/1"]),
        ("any", "p2", ["/exams/2"]),
        ("any", "p1", ["/exams/1"]),
    ]
    assert [page.go_back() and get_state() for _ in range(3)] == expected[-2::-1]
    assert [page.go_forward() and get_state() for _ in range(3)] == expected[1:]


def test_names_are_found_as_typed_in_the_browser(harness, page):
    names = {"山田太郎": "山田^太郎", "soren lukasz": "Søren^Łukasz", "dang yildiz": "Đặng^Y\u0131ld\u0131z"}
    for exam_id, (text, name) in enumerate(names.items(), 1):
        receive_exam(harness, f"P{exam_id}", name)
        with page.expect_navigation():
            page.get_by_role("searchbox").fill(text)
            page.keyboard.press("Enter")
        assert page.locator("a[data-row]").get_attribute("href") == f"/exams/{exam_id}"


def test_a_period_without_a_preset_is_displayed(client):
    assert '<option value="3" selected>Last 3 days' in client.get("/?days=3").text
