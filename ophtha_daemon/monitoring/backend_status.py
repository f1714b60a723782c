"""Which inference backend serves each model, and why a faster one does not. Imports no torch."""

from dataclasses import dataclass, field

from safetensors import SafetensorError

from ophtha_daemon.models.backends import InferenceBackend
from ophtha_daemon.models.bundle import Bundle, read_manifest
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store import registry
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.model_loads import list_model_loads
from ophtha_daemon.store.tables import Mode, RegisteredBundle


@dataclass(frozen=True)
class BackendStatus:
    model: str
    task: Task
    mode: Mode
    backend: str
    skipped_backends: dict[str, str] = field(default_factory=dict)
    """The reason that each faster backend does not serve."""
    host: str | None = None
    """None until a worker has loaded the model. `backend` is then the one that was verified for it."""
    device: str | None = None

    @property
    def explanation(self) -> str:
        reasons = [f"Not {backend}: {reason}." for backend, reason in self.skipped_backends.items()]
        hint = f"`ophtha validate {self.model} DATA --verify-forms` tries again; then restart the workers."
        return " ".join([*reasons, hint]) if reasons else ""


def list_backends(session: Session, home: Home) -> list[BackendStatus]:
    """Return the status of every active and shadow model."""
    return [
        status
        for task in Task
        for mode in Mode
        if (registered := registry.get_active_bundle(session, task, mode))
        for status in list_bundle_backends(session, home, registered, mode)
    ]


def list_bundle_backends(
    session: Session, home: Home, bundle: RegisteredBundle, mode: Mode
) -> list[BackendStatus]:
    """Return one status for each machine that serves `bundle`, or one from its verification records."""
    identity = str(bundle), bundle.task, mode
    if loads := list_model_loads(session, bundle):
        return [
            BackendStatus(*identity, row.backend, row.skipped_backends, row.host, row.device)
            for row in loads
            if not row.error
        ]
    directory, skipped_backends = registry.get_bundle_directory(home, bundle), dict[str, str]()
    try:
        verifications, _ = Bundle(directory, read_manifest(directory), bundle.sha256).load_verifications()
    except OphthaError, OSError, SafetensorError:  # `model_errors` reports a damaged bundle.
        return []
    for verification in verifications:
        if not verification.rejection_reason:
            return [BackendStatus(*identity, verification.backend, skipped_backends)]
        skipped_backends[verification.backend] = verification.rejection_reason
    return [BackendStatus(*identity, InferenceBackend.FLOAT32, skipped_backends)]
