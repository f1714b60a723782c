import datetime
import re

import pytest

from ophtha_daemon.demo.objects import Study
from ophtha_daemon.store.tables import Role
from tests.console.clients import create_user_client
from tests.console.exam_page_parser import (
    build_review,
    get_eye_data,
    get_html,
    get_page_text,
    list_review_fields,
    post_reviews,
    save_review,
)
from tests.support.exam_lifecycle import make_frames
from tests.support.harness import make_noise, make_photograph


@pytest.fixture
def second_client(harness, client):
    return create_user_client(harness.home, "second", Role.REVIEWER, client.app)


def get_next_exam_id(client, url="/label"):
    """Return the ID of the exam that the queue opens, or None if the queue is empty."""
    match = re.fullmatch(r"/label/(\d+)", client.get(url).url.path)
    return match and int(match[1])


def test_unanalysed_exam_is_reviewed_per_eye(harness, second_client):
    study = Study("P1")
    harness.receive_images(
        *(study.build_photograph(make_noise(seed), eye) for seed, eye in enumerate(("R", "L", None)))
    )
    right, left, unstated = get_eye_data(second_client, "/exams/1").values()
    eye_reviews = (
        build_review(right, "early", note="Notch at 7"),
        build_review(left, "ungradable"),
        build_review(unstated, "none"),
    )
    assert post_reviews(second_client, 1, *eye_reviews).status_code == 204
    assert list_review_fields(harness, "eye_key", "outcome", "image_ids", "author", "is_blind") == [
        ("R", "early", [1], "second", True),
        ("L", "ungradable", [2], "second", True),
        (unstated["side"], "none", [3], "second", True),
    ]
    pattern = r"by second, \d+ \w+ \d{4}, \d\d:\d\d: Glaucoma, early \. Notch at 7"
    assert re.search(pattern, get_page_text(second_client, "/exams/1"))


def test_discordant_review_warns_that_the_pacs_report_is_unchanged(harness, client, bundles):
    harness.activate_bundles(bundles["glaucoma"]).receive_images(
        Study("P1").build_photograph(make_photograph("advanced"))
    )
    harness.run_until_idle()
    assert 'data-action="agree" data-outcome="advanced"' in get_html(client, "/exams/1")
    for outcome, differs in (("advanced", False), ("glaucoma", False), ("ungradable", True), ("none", True)):
        save_review(client, "/exams/1", R=outcome)
        assert ("which the PACS still holds" in get_page_text(client, "/exams/1")) == differs
    assert "Right eye Reviewer: No glaucoma Model: Signs of glaucoma" in get_page_text(client, "/exams/1")
    assert 'class="result not-seen"' in get_html(client, "/exams/1")
    assert "3 earlier reviews" in get_page_text(client, "/exams/1")
    assert (harness.run_until_idle()[0]["revision"], len(harness.read_reports())) == (1, 1)


def test_stale_submission_saves_neither_eye(make_harness, database):
    harness, study = make_harness(database=database), Study("P1")
    client, second_client = create_user_client(harness.home), create_user_client(harness.home, "second")
    harness.receive_images(
        study.build_photograph(make_noise(1), "R"), study.build_photograph(make_noise(2), "L")
    )
    eyes = get_eye_data(client, "/exams/1")
    save_review(client, "/exams/1", L="early")
    response = post_reviews(client, 1, build_review(eyes["R"], "none"), build_review(eyes["L"], "none"))
    assert (response.status_code, "Left eye: You have reviewed this eye" in response.text) == (409, True)
    assert list_review_fields(harness, "eye_key", "author") == [("L", "admin")]

    harness.receive_images(study.build_photograph(make_noise(3), "L"))
    assert post_reviews(second_client, 1, build_review(eyes["L"], "none")).status_code == 204
    assert list_review_fields(harness, "image_ids", "is_current") == [([2], True), ([2], True)]
    assert "second reviewed 1 of 2 images" in get_page_text(client, "/exams/1")
    response = post_reviews(second_client, 1, build_review(eyes["R"], "none", image_ids=[1, 2]))
    assert (response.status_code, "images have changed" in response.text) == (409, True)


def test_invalid_review_is_rejected(harness, client):
    study = Study("P1")
    harness.receive_images(*(study.build_confocal(make_noise(shape=(3, 64, 64)), eye) for eye in "RL"))
    eye = get_eye_data(client, "/exams/1")["R"]
    for invalid_review in (
        build_review(eye, "early"),
        build_review(eye, "indeterminate"),
        build_review(eye, "maybe"),
        build_review(eye, "negative", image_ids=[]),
        build_review(eye, "negative", marked_frames=[[1, 2]]),
        build_review(eye, "positive", marked_frames=[[1, 4]]),
        build_review(eye, "positive", marked_frames=[[2, 1]]),
        build_review(eye, "positive", note="a" * 1001),
    ):
        assert post_reviews(client, 1, invalid_review).status_code == 400
    assert (
        post_reviews(client, 1).status_code
        == post_reviews(client, 9, build_review(eye, "positive")).status_code
        == 400
    )
    del client.headers["X-CSRF-Token"]
    assert post_reviews(client, 1, build_review(eye, "positive")).status_code == 403
    assert list_review_fields(harness) == []


def test_blind_page_is_independent_of_the_model_result(harness, client, bundles):
    previous, study = Study("P1", datetime.date.today() - datetime.timedelta(3)), Study("P1")
    blank = make_frames(30, is_positive=True).copy()
    blank[3] = 0
    harness.receive_images(study.build_confocal(blank), study.build_photograph(make_photograph("advanced")))
    harness.receive_images(
        study.build_photograph(make_photograph() // 12, "L"),
        previous.build_photograph(make_photograph("advanced")),
    )
    harness.receive_images(
        *(study.build_photograph(make_photograph(grade), None) for grade in ("none", "advanced"))
    )
    harness.run_until_idle()

    def fetch_pages():
        urls = ("/label/1", "/label/2", "/exams/2?blind=1")
        return [re.sub(r".*csrf.*", "", get_html(client, url)) for url in urls]

    unanalysed_pages = fetch_pages()
    harness.activate_bundles(*bundles.values())
    assert all(exam["results"] for exam in harness.run_until_idle())
    assert fetch_pages() == unanalysed_pages


def test_review_is_blind_only_if_its_author_never_viewed_the_result(harness, client, second_client, bundles):
    previous = Study("P1", datetime.date.today() - datetime.timedelta(3))
    for study in (Study("P1"), previous, Study("P3"), Study("P4")):
        harness.receive_images(study.build_photograph(make_photograph()))
    harness.activate_bundles(bundles["glaucoma"]).run_until_idle()
    get_html(client, "/exams/1")  # Its history displays the result of exam 2.
    client.get("/exams/3/revisions/1/report.pdf")
    assert "will not count as blind" in get_page_text(client, "/label/1")
    for exam_id in range(1, 5):
        save_review(client, f"/label/{exam_id}", R="early")
    save_review(second_client, "/label/1", R="none")
    assert list_review_fields(harness, "is_blind") == [(False,), (False,), (False,), (True,), (True,)]


def test_blind_page_hides_other_users_reviews(harness, client, second_client):
    harness.receive_images(Study("P1").build_confocal(make_noise(shape=(3, 64, 64))))
    eye_review = build_review(
        get_eye_data(client, "/label/1")["R"], "positive", marked_frames=[[1, 2]], note="Septate"
    )
    post_reviews(client, 1, eye_review, purpose="labelling")
    for user_client, marked in ((client, [[1, 2]]), (second_client, [])):
        text = get_page_text(user_client, "/label/1")
        assert (get_eye_data(user_client, "/label/1")["R"]["marked"], "Septate" in text) == (
            marked,
            bool(marked),
        )
        assert "by admin" in text


def test_queue_excludes_reviewed_skipped_and_assigned_exams(harness, client, second_client):
    harness.receive_images(*(Study(f"P{seed}").build_photograph(make_noise(seed)) for seed in range(3)))
    harness.receive_images(Study("K").build_confocal(make_noise(shape=(3, 64, 64))))
    harness.run_until_idle()
    assert get_next_exam_id(second_client, "/label?task=fk") == 4
    assert get_next_exam_id(client) == 1
    save_review(client, "/label/1", R="none")
    assert [get_next_exam_id(client, f"/label?after={exam_id}") for exam_id in (1, 2, 3)] == [2, 3, None]
    assert "Still without a full review: 3" in get_page_text(client, "/label?after=3")
    assert get_next_exam_id(second_client, "/label?after=4") is None
    assert get_next_exam_id(client) == 2


def test_only_a_randomly_selected_exam_counts_as_sampled(harness, client, second_client):
    harness.receive_images(*(Study(f"P{seed}").build_photograph(make_noise(seed)) for seed in range(5)))
    harness.run_until_idle()
    save_review(second_client, "/label/5", R="none")
    exam_id = get_next_exam_id(client)
    while exam_id:
        save_review(client, f"/label/{exam_id}", R="none")
        exam_id = get_next_exam_id(client, f"/label?after={exam_id}")
    rows = list_review_fields(harness, "exam_id", "author", "is_sampled")
    assert (len(rows), [row for row in rows if row[2]]) == (6, [(5, "admin", True)])
