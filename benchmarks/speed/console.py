"""Time the console over HTTP at 100,000 synthetic exams beside 1,000, on SQLite and on Postgres."""

import datetime
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import httpx2
from sqlalchemy import Text, case, cast

from benchmarks.speed.measure import Row, measure_seconds
from benchmarks.trials.scale import Number, Rows, add_exams
from ophtha_daemon.demo.pacs import find_free_port, is_listening
from ophtha_daemon.demo.run import train_on_phantoms
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store import registry, tables
from ophtha_daemon.store.tables import WorklistPriority
from tests.console.clients import add_account, submit_sign_in
from tests.support.harness import DaemonHarness
from tests.support.measured_visits import analyse_in_turn, build_visit
from tests.support.servers import Postgres, wait_until

_BASELINE_COUNT, _PRIOR_COUNT, _REPEATS = 1_000, 10, 15
_TIMESTAMP = datetime.datetime(2026, 1, 5, tzinfo=datetime.UTC)
_TARGET = 0.5
"""At most twice the time at `_BASELINE_COUNT` exams."""

# Title: path, form fields, expected text, target.
_REQUESTS = {
    "Worklist": ("/", {}, "data-row", _TARGET),
    "Exam with ten priors": (f"/exams/{_PRIOR_COUNT + 1}", {}, f"{_PRIOR_COUNT} other visits", _TARGET),
    "Worklist, filtered": ("/?task=glaucoma&group=glaucoma&order=newest", {}, "data-row", None),
    "Poll": ("/urgent", {}, '"count":10', None),
    "Operations page": ("/operations", {}, "Peers", None),
    "Search by name": ("/search", {"text": "phantom 100777"}, "data-row", None),
}


def run_benchmark(work_directory: Path, quick: bool) -> list[Row]:
    bundle, counts = ensure_bundle(work_directory), (_BASELINE_COUNT, 2_000 if quick else 100_000)
    rows = list(compare_sizes(work_directory / "SQLite", bundle, {count: {} for count in counts}))
    with closing(Postgres()) as postgres:
        databases = {count: {"url": postgres.create_database()} for count in counts}
        return [*rows, *compare_sizes(work_directory / "Postgres", bundle, databases)]


def ensure_bundle(work_directory: Path) -> Path:
    """Return the directory of a demonstration glaucoma bundle, which is trained on the first call."""
    if not (bundle := work_directory / "bundle").exists():
        shutil.rmtree(directory := work_directory / "training", ignore_errors=True)
        home = DaemonHarness(directory).home
        with train_on_phantoms(home, directory / "archive"):
            pass
        with home.database.begin_read() as session:
            model = registry.get_active_bundles(session)[Task.GLAUCOMA]
        shutil.copytree(registry.get_bundle_directory(home, model), bundle)
    return bundle


def compare_sizes(directory: Path, bundle: Path, databases: dict[int, dict[str, str]]) -> Iterator[Row]:
    """`databases` maps two exam counts, the smaller first, to their settings. Their requests alternate."""
    shutil.rmtree(directory, ignore_errors=True)
    with ExitStack() as stack:
        clients = [
            stack.enter_context(_open_console(directory / str(count), bundle, database, count))
            for count, database in databases.items()
        ]
        for title, (*request, target) in _REQUESTS.items():
            operations = [partial(_request_page, client, *request) for client in clients]
            _, *times = ([*map(measure_seconds, operations)] for _ in range(1 + _REPEATS))  # One warm-up.
            baseline_seconds, seconds = map(median, zip(*times, strict=True))
            title = f"{title}, {max(databases):,} exams, {directory.name}"
            yield Row(title, seconds, f"{min(databases):,} exams", baseline_seconds, target)


@contextmanager
def _open_console(
    directory: Path, bundle: Path, database: dict[str, str], exam_count: int
) -> Iterator[httpx2.Client]:
    harness = DaemonHarness(directory, database=database, console={"port": (port := find_free_port())})
    visits = (build_visit(2010 + index, 0.4) for index in range(_PRIOR_COUNT + 1))
    exams = analyse_in_turn(harness.activate_bundles(bundle), *visits)
    assert len(exams[-1]["results"][0]["priors"]) == _PRIOR_COUNT
    add_exams(harness, exam_count - len(exams), build_exam_rows)
    with (
        harness.run_daemon("console"),
        httpx2.Client(base_url=harness.home.settings.console.url, trust_env=False) as client,
    ):
        wait_until(lambda: is_listening(port))
        submit_sign_in(client, add_account(harness.home))
        yield client


def _request_page(client: httpx2.Client, path: str, form: dict[str, str], expected_text: str) -> None:
    response = client.request("POST" if form else "GET", path, data=form, follow_redirects=True)
    assert response.status_code == 200 and expected_text in response.text, path


def build_exam_rows(number: Number) -> Rows:
    """Return the rows of an unreviewed exam with a result of bundle 1. The first ten exams are urgent."""
    text, is_urgent, has_glaucoma = cast(number, Text), number <= 100_010, number % 7 == 0
    task = case((is_urgent, "fk"), else_="glaucoma")
    outcome = case((is_urgent, "positive"), (has_glaucoma, "early"), else_="none")
    priority = case(
        (is_urgent, int(WorklistPriority.KERATITIS)),
        (has_glaucoma, int(WorklistPriority.GLAUCOMA)),
        else_=int(WorklistPriority.CLEAR),
    )
    patient = {"patient_id": "P" + text, "issuer": "", "date": _TIMESTAMP.date()}
    exam = {"key": text, "task": task, "standing": priority, "name_key": "phantom " + text}
    image = {"state": "in_exam", "received_at": _TIMESTAMP, "calling_ae": "PACS", "sop_instance_uid": text}
    image |= {"patient_name": "Phantom^" + text, "eye": "R"}
    revision = {"number": 1, "image_ids": [], "is_requested": False, "created_at": _TIMESTAMP}
    common = {"mode": "active", "bundle_id": 1, "created_at": _TIMESTAMP}
    analysis = {"software_version": "", "scores": [], "results": []}
    eye = {"side": "R", "task": task, "outcome": outcome, "uncertainty": 0.1, "is_latest": True}
    event = {"created_at": _TIMESTAMP, "author": "admin", "action": "see result", "details": {}}
    return [
        (tables.Exam, {"id": number, **exam, **patient}),
        (tables.Instance, {"exam_id": number, **image, **patient}),
        (tables.Revision, {"id": number, "exam_id": number, **revision}),
        (tables.Analysis, {"id": number, "revision_id": number, **analysis, **common}),
        (tables.AnalysedEye, {"analysis_id": number, "exam_id": number, **eye, **common}),
        (tables.Event, {"exam_id": number, **event}),
    ]
