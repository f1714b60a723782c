"""The models that one process has loaded. Each is loaded once, and replaced when another is activated."""

import logging
import time
from dataclasses import dataclass

from ophtha_daemon.core.processes import format_exception_location
from ophtha_daemon.models import tasks
from ophtha_daemon.models.bundle import Manifest
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.runtime.device import choose_device
from ophtha_daemon.store import queue, registry
from ophtha_daemon.store.error_messages import explain_load_error
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.model_loads import get_change_times, record_model_load
from ophtha_daemon.store.tables import Mode, RegisteredBundle

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30


@dataclass(frozen=True)
class LoadedModel:
    registered: RegisteredBundle
    manifest: Manifest
    model: tasks.Model
    device: str

    @property
    def backend(self) -> str:
        return self.model.backend


class ModelService:
    def __init__(self, home: Home, mode: Mode = Mode.ACTIVE) -> None:
        self._home, self._mode = home, mode
        self._models: dict[Task, LoadedModel] = {}
        self._retry_at: dict[tuple[float, ...], float] = {}

    def refresh_models(self) -> dict[Task, LoadedModel]:
        """Return the models that may run now. One that fails to load is omitted, so its exams wait."""
        for bundle in self._list_unloaded_bundles():
            key = bundle.id, *get_change_times(self._home, bundle)  # A repair ends the retry delay.
            if time.monotonic() < self._retry_at.get(key, 0):
                continue
            try:
                self._load_model(bundle)
            except Exception as error:
                cause = error if isinstance(error, OphthaError) else format_exception_location(error)
                log.error("%s exams wait for %s, which cannot serve: %s", bundle.task, bundle, cause)
                self._retry_at[key] = time.monotonic() + _RETRY_SECONDS
                with self._home.database.begin_write() as session:
                    record_model_load(session, bundle, error=explain_load_error(error))
        permitted_tasks = queue.list_permitted_tasks(self._home.settings)
        return {task: model for task, model in self._models.items() if task in permitted_tasks}

    def load_active_models(self) -> None:
        """Load every active model, and raise the error of one that fails."""
        for bundle in self._list_unloaded_bundles():
            self._load_model(bundle)

    def load_for_illustrations(self, registered: RegisteredBundle) -> tasks.Model | None:
        """Return the model of `registered`, which need not be active. None if its files are unusable."""
        if (loaded := self._models.get(registered.task)) and loaded.registered.id == registered.id:
            return loaded.model
        try:
            return tasks.get_trainer(registered.task).load_model(
                registry.open_bundle(self._home, registered), "cpu"
            )
        except OphthaError as error:
            log.warning("%s cannot illustrate a signed report: %s", registered, error)
            return None

    def _load_model(self, registered: RegisteredBundle) -> None:
        registry.check_can_serve(self._home, registered)
        bundle = registry.open_bundle(self._home, registered)
        device = choose_device(self._home.settings.analysis.device)
        model = tasks.load_model(bundle, device)
        with self._home.database.begin_write() as session:
            record_model_load(session, registered, device, model.backend, model.networks.skipped_backends)
        self._models[registered.task] = LoadedModel(registered, bundle.manifest, model, device)
        log.info("%s serves %s on %s, as %s", registered, registered.task, device, model.backend)

    def _list_unloaded_bundles(self) -> list[RegisteredBundle]:
        """Unload the models that are no longer active, and return the active bundles that are not loaded."""
        with self._home.database.begin_read() as session:
            bundles = registry.get_active_bundles(session, self._mode).values()
        ids = {bundle.id for bundle in bundles}
        self._models = {task: model for task, model in self._models.items() if model.registered.id in ids}
        return [bundle for bundle in bundles if bundle.task not in self._models]
