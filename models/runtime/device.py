"""The device that runs networks, and its backends. torch and OpenVINO are imported on first use."""

import ctypes
from pathlib import Path

from ophtha_daemon.models.backends import InferenceBackend
from ophtha_daemon.models.errors import OphthaError


def choose_device(requested: str = "auto") -> str:
    """Return the torch device for `requested`. "auto" is CUDA if there is a GPU, and otherwise the CPU."""
    if requested == "cpu" or (requested == "auto" and not _has_gpu_driver()):
        return "cpu"
    import torch

    if requested == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if requested.startswith("cuda") and (torch.device(requested).index or 0) >= torch.cuda.device_count():
        hint = 'Set analysis.device to "auto" or "cpu".'
        raise OphthaError(f'This machine has no device "{requested}". {hint}')
    return requested


def list_compiled_backends(device: str) -> list[InferenceBackend]:
    """Return the compiled backends that `device` supports on this machine, fastest first."""
    if device != "cpu":
        return [InferenceBackend.CUDA_FLOAT16] if device.startswith("cuda") else []
    from ophtha_daemon.models.runtime.openvino_runner import supports_bfloat16

    bfloat16 = [InferenceBackend.OPENVINO_BFLOAT16] if supports_bfloat16() else []
    return [InferenceBackend.OPENVINO_INT8, *bfloat16, InferenceBackend.OPENVINO_FLOAT32]


def _has_gpu_driver() -> bool:
    """torch finds no GPU without NVIDIA's driver library or, in a ROCm build, AMD's device file."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()
    return True
