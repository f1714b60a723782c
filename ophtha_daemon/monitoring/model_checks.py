"""`ophtha doctor` checks of the models and the inference device."""

import shutil

from ophtha_daemon.models.backends import NOT_VERIFIED, InferenceBackend
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.runtime.device import choose_device
from ophtha_daemon.monitoring.backend_status import BackendStatus, list_bundle_backends
from ophtha_daemon.monitoring.check_results import FAILED, OK, WARNING, CheckMessages
from ophtha_daemon.monitoring.model_errors import find_model_error
from ophtha_daemon.store import heartbeats, registry
from ophtha_daemon.store.error_messages import explain_load_error
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Mode


def check_gpu(home: Home) -> CheckMessages:
    import torch

    requested = home.settings.analysis.device
    if (device := choose_device(requested)) != "cpu":
        try:
            (torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)).sum().item()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise OphthaError(f"{device} failed: {cause}. Check the driver and free memory.") from None
        yield OK, f"{torch.cuda.get_device_name(device)} passed a test computation."
    elif requested == "auto" and shutil.which("nvidia-smi"):
        hint = 'Check `nvidia-smi` as this user and that PyTorch has CUDA, or set analysis.device = "cpu".'
        yield WARNING, f"An NVIDIA driver is installed, but PyTorch finds no GPU. {hint}"
    else:
        yield OK, "No GPU is used; analysis runs on the CPU."


def check_model(home: Home, task: Task, mode: Mode) -> CheckMessages:
    with home.database.begin_read() as session:
        registered = registry.get_active_bundle(session, task, mode)
        model_error = registered and find_model_error(session, home, registered, mode)
        has_worker = bool(heartbeats.count_running_roles(session)["worker"])
    if model_error and has_worker:  # A stopped worker's error may be outdated, so the model is loaded below.
        yield FAILED, str(model_error)
        return
    if registered is None:
        if mode is Mode.ACTIVE:
            hint = "See `ophtha train` and `ophtha models activate`."
            yield WARNING, f"None is active, so its exams wait. {hint}"
        return
    from ophtha_daemon.models import tasks

    registry.check_can_serve(home, registered)
    bundle = registry.open_bundle(home, registered)
    device = choose_device(home.settings.analysis.device)
    try:
        networks = tasks.load_model(bundle, "cpu").networks  # The worker may hold all GPU memory.
    except Exception as error:
        raise OphthaError(explain_load_error(error)) from error
    yield OK, f"{registered} is intact, and loads."
    with home.database.begin_read() as session:
        statuses = list_bundle_backends(session, home, registered, mode)
    if device == "cpu":
        statuses = [BackendStatus(str(registered), task, mode, networks.backend, networks.skipped_backends)]
    elif not any(status.host for status in statuses):  # A backend verified on a CPU does not serve a GPU.
        reasons = {v.backend: v.rejection_reason for v in bundle.load_verifications()[0]}
        backend, skipped = InferenceBackend.CUDA_FLOAT16, dict[str, str]()
        if reason := reasons.get(backend, NOT_VERIFIED):
            skipped = {backend: reason} if networks.are_worth_converting else {}
            backend = InferenceBackend.FLOAT32
        statuses = [BackendStatus(str(registered), task, mode, backend, skipped)]
    for status in statuses:
        message = f"It runs as {status.backend} on {status.device or device}. {status.explanation}"
        yield WARNING if status.skipped_backends else OK, message.strip()
