"""What training, comparison and export make of several reviewers."""

import csv
import json

import pytest

from ophtha_daemon.datasets.review_dataset import load_reviewed_dataset
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.findings import Task
from tests.support.harness import make_noise
from tests.support.records import add_review, receive_reviewed
from tests.workflows.test_comparison import add_scored_exams


@pytest.fixture
def harness(make_harness):
    return make_harness()


def test_disputed_eyes_are_counted_and_are_no_labels(harness, tmp_path):
    pairs = [("early", "glaucoma"), ("early", "advanced"), ("none", "early"), ("glaucoma", "ungradable")]
    for seed, (first, second) in enumerate(pairs):
        exam_id = receive_reviewed(harness, Study(f"P{seed}").build_photograph(make_noise(seed)), R=first)
        add_review(harness, exam_id, R=second, author="second")
    assert [case.label for case in load_reviewed_dataset(harness.home, Task.GLAUCOMA).cases] == ["early"]
    assert "reviewers disagree: 3." in harness.run_command(
        "export", "images", "glaucoma", tmp_path / "images"
    )
    assert "reviewers disagree: 3." in harness.run_command("export", "results", tmp_path / "results.csv")
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [(row["review"], row["reviewers_disagree"]) for row in rows] == [
        ("early", "False"),
        *[("", "True")] * 3,
    ]
    assert [tuple(review["outcome"] for review in json.loads(row["reviews"])) for row in rows] == pairs

    add_review(harness, 3, R="early")
    assert len(load_reviewed_dataset(harness.home, Task.GLAUCOMA).cases) == 2


def test_frames_on_which_reviewers_differ_are_excluded(harness):
    image = Study("P1").build_confocal(make_noise(shape=(5, 64, 64)))
    receive_reviewed(harness, image, R="positive", marked=[(0, 1), (0, 2)])
    add_review(harness, 1, R="positive", marked=[(0, 2), (0, 3)], author="second")
    dataset = load_reviewed_dataset(harness.home, Task.FK)
    assert list(dataset.cases[0].frame_labels) == [True, False, False]
    assert "disagree on 2 of its frames" in dataset.exclusions[0].reason


@pytest.mark.parametrize(("marked_index", "expected"), [(1, ["positive"]), (0, [])])
def test_a_finding_in_later_images_does_not_contradict_a_negative_review(harness, marked_index, expected):
    first, late = Study("P1").build_confocal_series(make_noise(shape=(2, 64, 64)))
    receive_reviewed(harness, first, R="negative")
    harness.receive_images(late)
    add_review(harness, 1, R="positive", marked=[(marked_index, 1)], author="second")
    assert [case.label for case in load_reviewed_dataset(harness.home, Task.FK).cases] == expected


def test_comparison_counts_disputed_eyes_and_the_sample_ignores_unblinded_colleagues(harness):
    add_scored_exams(harness)
    (before,) = harness.run_json("models", "compare")["comparisons"]
    add_review(harness, 1, R="ungradable", author="second")
    add_review(harness, 2, R="ungradable", author="second", is_sampled=True)
    add_review(harness, 5, R="early", author="second", is_blind=False)
    (after,) = harness.run_json("models", "compare")["comparisons"]
    assert [before[key]["eyes"] - after[key]["eyes"] for key in ("all_reviews", "random_sample")] == [2, 1]
    assert "Eyes left out, since their reviewers disagree: 2." in after["notes"]
