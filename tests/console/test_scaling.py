"""The database work of the worklist, the poll and the exam page does not grow with the number of exams."""

import itertools

from sqlalchemy import event

from benchmarks.speed.console import build_exam_rows
from benchmarks.trials.scale import add_exams
from ophtha_daemon.console import worklist
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.store.tables import Exam, WorklistPriority
from tests.console.clients import create_user_client
from tests.console.test_worklist import parse_exam_ids
from tests.support.harness import make_noise
from tests.support.records import add_model

PATHS = (
    "/",
    "/?order=newest",
    "/?review=any",
    "/?review=done",
    "/?task=fk",
    "/?task=glaucoma&group=clear&page=2",
    "/?days=7",
    "/?days=7&review=any&order=newest&task=glaucoma",
    "/?days=7&review=any&order=newest",
    "/urgent",
    "/exams/1",
    "/operations",
)


def test_sqlite_instruction_count_does_not_grow(harness, client, monkeypatch):
    monkeypatch.setattr(worklist, "MAX_EXACT_COUNT", 50)
    add_model(harness, "grader")
    harness.receive_images(*(Study(f"P{seed}").build_photograph(make_noise(seed)) for seed in range(2)))
    harness.close_exams()
    with harness.home.database.begin_write() as session:  # Two priorities have an exam from today.
        session.get_one(Exam, 2).worklist_priority = WorklistPriority.CLEAR
    counter = itertools.count()

    @event.listens_for(harness.home.database.engine, "checkout")
    def set_progress_handler(connection, *_):
        connection.set_progress_handler(lambda: next(counter) < 0, 10)

    def count_instructions(path):
        start = next(counter)
        assert client.get(path).status_code == 200
        return next(counter) - start

    costs = []
    for exam_count in (1_000, 9_000):
        add_exams(harness, exam_count, build_exam_rows)
        costs.append({path: count_instructions(path) for path in PATHS})
    small, large = costs
    assert {path: (small[path], large[path]) for path in PATHS if large[path] > 1.5 * small[path]} == {}


def test_pages_beyond_the_count_limit_list_every_exam_once(database_harness, monkeypatch):
    monkeypatch.setattr(worklist, "MAX_EXACT_COUNT", 12)
    monkeypatch.setattr(worklist, "PAGE_SIZE", 9)
    add_model(database_harness, "grader")
    add_exams(database_harness, 40, build_exam_rows)
    client = create_user_client(database_harness.home)
    assert "1 to 9 of 12+" in client.get("/").text and "37 to 40 of 40<" in client.get("/?page=99").text
    newest = list(range(100_040, 100_000, -1))
    by_priority = sorted(
        newest, key=lambda exam_id: (exam_id > 100_010, exam_id > 100_010 and exam_id % 7 > 0)
    )
    for order, expected in (("newest", newest), ("pressing", by_priority)):
        pages = [client.get(f"/?order={order}&page={page}") for page in range(1, 6)]
        assert [exam_id for page in pages for exam_id in parse_exam_ids(page)] == expected
        assert ['data-key="n"' in page.text for page in pages] == [True] * 4 + [False]
