"""The model pages: metrics, thresholds, model cards, validation reports and shadow comparisons."""

from dataclasses import dataclass
from datetime import datetime

from fastapi import APIRouter, HTTPException, Response
from markdown_it import MarkdownIt
from markupsafe import Markup

from ophtha_daemon.console.exam_table import build_entries
from ophtha_daemon.console.report_pages import find_validation_reports
from ophtha_daemon.console.request_context import RowId, UserContext
from ophtha_daemon.models.bundle import CARD, Manifest
from ophtha_daemon.models.evaluation.formatting import build_metrics_table
from ophtha_daemon.models.evaluation.results import Estimate
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.task_registry import TASK_SPECS
from ophtha_daemon.monitoring.model_errors import ModelError, inspect_model
from ophtha_daemon.store import registry, worklist
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Mode, RegisteredBundle
from ophtha_daemon.workflows.model_card import build_thresholds_table, list_limitations

router = APIRouter(prefix="/models")

# An imported model card is untrusted, so HTML, links and images are disabled.
_MARKDOWN = MarkdownIt("js-default").disable(["link", "autolink", "image"])


@dataclass(frozen=True)
class ModelEntry:
    model: RegisteredBundle
    mode: Mode | None
    manifest: Manifest | None
    """None if there is an `error`."""
    error: ModelError | None

    @property
    def headline_metrics(self) -> dict[str, Estimate]:
        metrics = self.manifest.metrics if self.manifest else {}
        names = TASK_SPECS[self.model.task].headline_metrics
        return {name: Estimate(**metrics[name]) for name in names if name in metrics}


@router.get("")
def show_model_list(context: UserContext) -> Response:
    with context.home.database.begin_read() as session:
        entries = [_build_entry(session, context.home, model) for model in registry.list_bundles(session)]
        waiting = {task: registry.count_waiting_exams(session, task) for task in Task}
    entries.sort(key=lambda entry: (entry.mode is None, entry.mode is Mode.SHADOW, -entry.model.id))
    by_task = {task: [entry for entry in entries if entry.model.task is task] for task in Task}
    return context.render_page("models.html", entries_by_task=by_task, waiting_counts=waiting)


@router.get("/compare/{task}")
def show_comparison(context: UserContext, task: Task) -> Response:
    from ophtha_daemon.workflows.comparison import compare_models  # Imports SciPy, which is slow.

    with context.home.database.begin_read() as session:
        if not (comparison := compare_models(session, task)):
            raise HTTPException(404, f"No {task} model is in shadow. `ophtha models shadow NAME` starts one.")
        exams = worklist.list_exams(session, [eye.exam_id for eye in comparison.disagreements])
        entries = {entry.exam.id: entry for entry in build_entries(session, exams)}
    context.record_event("view comparison", exams=sorted(entries))
    return context.render_page("comparison.html", comparison=comparison, entries=entries)


@router.get("/{model_id}")
def show_model_page(context: UserContext, model_id: RowId) -> Response:
    with context.home.database.begin_read() as session:
        model = _get_model(session, model_id)
        entry = _build_entry(session, context.home, model, verify=True)
        history = registry.list_threshold_sets(session, model)
    if not (manifest := entry.manifest):
        return context.render_page("model.html", entry=entry)
    directory = registry.get_bundle_directory(context.home, model)
    card = (directory / CARD).read_text(encoding="utf-8", errors="replace")
    reports = find_validation_reports(context.home, model)
    return context.render_page(
        "model.html",
        entry=entry,
        limitations=list_limitations(manifest),
        metrics=build_metrics_table("On held-out patients", manifest.metrics),
        has_new_thresholds=history[-1].values != manifest.thresholds,
        thresholds=build_thresholds_table("In force", model.task, history[-1].values),
        history=history,
        card=Markup(_MARKDOWN.render(card)),
        report_times={stamp: datetime.fromtimestamp(path.stat().st_mtime) for stamp, path in reports.items()},
    )


def _get_model(session: Session, model_id: int) -> RegisteredBundle:
    for model in registry.list_bundles(session):
        if model.id == model_id:
            return model
    raise HTTPException(404, "There is no such model.")


def _build_entry(
    session: Session, home: Home, model: RegisteredBundle, *, verify: bool = False
) -> ModelEntry:
    mode = next((mode for mode in Mode if registry.is_active(session, model, mode)), None)
    return ModelEntry(model, mode, *inspect_model(session, home, model, mode, verify=verify))
