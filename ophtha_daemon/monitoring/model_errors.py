"""Why an active or shadow model cannot serve. Imports no torch."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ophtha_daemon.models.bundle import Bundle, Manifest, NewerFormatError, read_manifest
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store import alerts, model_loads, registry
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.error_messages import explain_file_error
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Mode, RegisteredBundle


@dataclass(frozen=True)
class ModelError:
    model: str
    task: Task
    mode: Mode | None
    is_damaged: bool
    """Its files are missing or modified. False if they are intact and fail to load."""
    reason: str
    """The cause and the remedy."""

    @property
    def state(self) -> str:
        return "damaged" if self.is_damaged else "not loadable"

    @property
    def summary(self) -> str:
        return f"The {self.mode or 'registered'} model {self.model} is {self.state}."

    @property
    def workaround(self) -> str:
        if self.mode is Mode.ACTIVE:
            return "Exams wait while no worker can load it. `ophtha models activate` selects another model."
        if self.mode is Mode.SHADOW:
            return f"Reports are not affected. `ophtha models shadow {self.model} --stop` ends the trial."
        return ""

    def __str__(self) -> str:
        return f"{self.summary} {self.reason} {self.workaround}".rstrip()


def list_model_errors(session: Session, home: Home, *modes: Mode) -> list[ModelError]:
    """Return the errors of the models in `modes`, by default the active and the shadow models."""
    return [
        error
        for mode in modes or Mode
        for bundle in registry.get_active_bundles(session, mode).values()
        if (error := find_model_error(session, home, bundle, mode))
    ]


def find_model_error(
    session: Session, home: Home, bundle: RegisteredBundle, mode: Mode | None
) -> ModelError | None:
    """Verify the files of `bundle` and, if it has a `mode`, look for a worker that failed to load them."""
    identity, change_times = (str(bundle), bundle.task, mode), model_loads.get_change_times(home, bundle)
    try:
        if failure := _verify_files(registry.get_bundle_directory(home, bundle), change_times):
            return ModelError(*identity, *failure)
    except OSError as error:  # Not cached, since it may be transient.
        return ModelError(*identity, False, explain_file_error(error))
    for load in model_loads.list_model_loads(session, bundle) if mode else ():
        if load.error and load.loaded_at.timestamp() > max(change_times):  # Otherwise repaired since.
            return ModelError(*identity, False, f"On {load.host}: {load.error}")
    return None


def inspect_model(
    session: Session, home: Home, bundle: RegisteredBundle, mode: Mode | None, *, verify: bool = False
) -> tuple[Manifest | None, ModelError | None]:
    """Return the manifest or the error. Without `mode` or `verify`, a valid manifest skips the checksums."""
    if (mode or verify) and (error := find_model_error(session, home, bundle, mode)):
        return None, error
    with suppress(OphthaError, OSError):
        return read_manifest(registry.get_bundle_directory(home, bundle)), None
    return None, find_model_error(session, home, bundle, mode)


def raise_model_alerts(home: Home) -> None:
    """Raise alerts for active models only: shadow models produce no reports."""
    with home.database.begin_read() as session:
        texts = {error.model: str(error) for error in list_model_errors(session, home, Mode.ACTIVE)}
    with home.database.begin_write() as session:
        alerts.update_condition_alerts(session, alerts.MODEL, texts, texts.keys())


@lru_cache(maxsize=64)
def _verify_files(directory: Path, _change_times: tuple[float, ...]) -> tuple[bool, str] | None:
    """Return (is_damaged, reason) or None. The files are hashed again only if `_change_times` differs."""
    try:
        if Bundle.from_directory(directory).sha256 != directory.name:
            return True, "Its files are not those that were registered. Import it again."
    except OphthaError as error:
        return not isinstance(error, NewerFormatError), str(error)
    return None
