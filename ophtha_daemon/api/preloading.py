"""Loading of the glaucoma model's compiled networks while `analyze` imports its other modules."""

from contextlib import AbstractContextManager, nullcontext

from ophtha_daemon.models.bundle import COMPILED
from ophtha_daemon.models.findings import Modality, Task
from ophtha_daemon.store import registry
from ophtha_daemon.store.home import Home


def preload_networks(home: Home, treat_as: Modality | None) -> AbstractContextManager[None]:
    """The task is unknown until routing, so this assumes glaucoma unless `treat_as` excludes it."""
    with home.database.begin_read() as session:
        registered = registry.get_active_bundle(session, Task.GLAUCOMA)
    if registered is None or treat_as is Modality.IVCM:
        return nullcontext()
    if not (cache_root := registry.get_bundle_directory(home, registered) / COMPILED).exists():
        return nullcontext()
    from ophtha_daemon.models.runtime.openvino_runner import preload_compiled

    return preload_compiled(cache_root)
