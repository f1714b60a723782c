"""A validation report of simulated cases, for the model with ID 1."""

from functools import cache

from ophtha_daemon.models.evaluation.report import render_report
from ophtha_daemon.models.evaluation.results import Table
from ophtha_daemon.models.keratitis.evaluator import evaluate_cases
from ophtha_daemon.store import registry
from tests.models.keratitis.test_evaluator import SCORED

REPORT_PATH = "/models/1/reports/held-out"
CASE_NAME = "SECRET" * 20


@cache
def render_validation_report():
    exclusions = Table("Left out", ("File", "Reason"), [(CASE_NAME, "unreadable")])
    return render_report(
        "Validation", {"Data": CASE_NAME}, ["A warning."], evaluate_cases(SCORED, 0), [exclusions]
    )


def write_validation_report(harness):
    with harness.home.database.begin_read() as session:
        name = min(registry.list_bundles(session), key=lambda model: model.id).name
    (directory := harness.home.directory / "validation").mkdir()
    (directory / f"{name}-1-held-out.html").write_text(render_validation_report())
