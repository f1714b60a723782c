"""The result of the last load of each bundle on each machine: an inference backend, or an error."""

import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sqlalchemy import select
from sqlalchemy.orm import Session

from ophtha_daemon.models.bundle import FILES
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store import registry
from ophtha_daemon.store.database import acquire_lock, get_current_time
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import ModelLoad, RegisteredBundle, RunningRole


def record_model_load(
    session: Session,
    bundle: RegisteredBundle,
    device: str = "",
    backend: str = "",
    skipped_backends: Mapping[str, str] | None = None,
    error: str = "",
) -> None:
    acquire_lock(session, "registry")  # Two workers of one machine may start together.
    session.merge(
        ModelLoad(
            bundle_id=bundle.id,
            host=socket.gethostname(),
            device=device,
            backend=backend,
            skipped_backends=dict(skipped_backends or {}),
            loaded_at=get_current_time(session),
            error=error,
        )
    )


def list_model_loads(session: Session, bundle: RegisteredBundle) -> Sequence[ModelLoad]:
    """Return the loads on machines that have a worker or, if there is none, the latest load."""
    loads = session.scalars(select(ModelLoad).filter_by(bundle_id=bundle.id).order_by("loaded_at")).all()
    processes = session.scalars(select(RunningRole.process).filter_by(role="worker"))
    hosts = {process.rpartition(":")[0] for process in processes}
    return [load for load in loads if load.host in hosts] or loads[-1:]


def list_serving_tasks(session: Session) -> set[Task]:
    """Return the tasks that have an active model, unless it failed to load on every machine."""
    return {
        task
        for task, bundle in registry.get_active_bundles(session).items()
        if not (loads := list_model_loads(session, bundle)) or not all(load.error for load in loads)
    }


def get_change_times(home: Home, bundle: RegisteredBundle) -> tuple[float, ...]:
    """Return the ctime of each accessible file of `bundle`. Any damage or repair changes the result."""
    directory, change_times = registry.get_bundle_directory(home, bundle), []
    for name in FILES:
        with suppress(OSError):
            change_times.append((directory / name).stat().st_ctime)
    return tuple(change_times)
