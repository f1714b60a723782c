"""Checks that a GPU agrees with the CPU on both tasks, and times it against the plain pipelines.

    python -m benchmarks.speed.gpu

It needs only this repository, torch, timm and the array libraries: the weights are random and the images
are phantoms. Times run from decoded arrays to findings. It exits with 1 if an output differs.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

from benchmarks.speed import eye_baseline, eye_model, keratitis_baseline
from benchmarks.speed.measure import measure_seconds
from ophtha_daemon.demo.phantoms import cornea, retina
from ophtha_daemon.models import tasks
from ophtha_daemon.models.backend_comparison import compare_findings
from ophtha_daemon.models.backends import InferenceBackend
from ophtha_daemon.models.cases import ImageInput, Pixels
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Finding, Modality, Outcome, Region, Task
from ophtha_daemon.models.glaucoma.calibration import (
    Calibration,
    PlattScaling,
    format_combination,
    list_combinations,
)
from ophtha_daemon.models.glaucoma.grader import Grader
from ophtha_daemon.models.glaucoma.network import GraderModules
from ophtha_daemon.models.glaucoma.rules import DEFAULTS
from ophtha_daemon.models.imaging.out_of_distribution import OutOfDistributionDetector
from ophtha_daemon.models.keratitis.detector import Detector
from ophtha_daemon.models.keratitis.image_network import ImageNetwork
from ophtha_daemon.models.keratitis.sequence_network import SequenceNetwork
from ophtha_daemon.models.recipes import load_recipe
from ophtha_daemon.models.runtime.backbones import build_empty_backbone
from ophtha_daemon.models.runtime.device import choose_device

_FRAMES_COMPARED = 150
"""Two full batches and a partial one."""
_MAX_FEATURE_ERROR, _MAX_DIFFERENCE = 0.02, 0.002
"""Random weights give nearly constant probabilities, so the usual limits would miss even permuted rows."""


@dataclass(frozen=True)
class Workload:
    title: str
    task: Task
    make_model: Callable[[str], tasks.Model]
    thresholds: tasks.Thresholds
    images: Sequence[ImageInput]
    baseline: Callable[..., object]

    def predict_finding(self, model: tasks.Model, count: int | None = None) -> Finding:
        images = self.images[:count]
        return tasks.get_rules(self.task).decide_outcome(
            model.score_eye(images, model.extract_features(images)), self.thresholds
        )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda", help="cpu tries the command itself, with OpenVINO")
    parser.add_argument("--small", action="store_true", help="tiny networks and inputs")
    options = parser.parse_args(arguments)
    try:
        device = choose_device(options.device)
    except OphthaError:
        parser.error(f"this machine has no device {options.device}")
    name = "CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}; random weights, phantoms\n")
    print("| Work | Backend | Ophtha, s | Plain, s | Ratio | Feature error | Largest difference | Agrees |")
    print("|---" * 8 + "|")
    eyes = (
        _build_eye_workload(recipe, options.small)
        for recipe in (["demo"] if options.small else ["default", "paper"])
    )
    results = [
        _measure_workload(workload, device, 1 if options.small else 3)
        for workload in (_build_keratitis_workload(options.small), *eyes)
    ]
    return 0 if all(results) else 1


def _measure_workload(workload: Workload, device: str, repeats: int) -> bool:
    reference, model = workload.make_model("cpu"), workload.make_model(device)
    exact, reference_outputs = (
        workload.predict_finding(reference, _FRAMES_COMPARED),
        reference.networks.compute_pattern_outputs(),
    )
    if repeats > 1:
        workload.baseline(model)  # A GPU's first call chooses its kernels.
    baseline_seconds, agrees = measure_seconds(partial(workload.baseline, model), repeats), True
    with TemporaryDirectory() as cache:
        for backend in (
            InferenceBackend.FLOAT32,
            InferenceBackend.OPENVINO_FLOAT32 if device == "cpu" else InferenceBackend.CUDA_FLOAT16,
        ):
            if backend is not InferenceBackend.FLOAT32:
                model.networks.set_backend(backend, {}, Path(cache))
            verification = compare_findings(
                backend, [exact], [workload.predict_finding(model, _FRAMES_COMPARED)]
            )
            error = np.max(
                [
                    np.linalg.norm(output - reference_outputs[key]) / np.linalg.norm(reference_outputs[key])
                    for key, output in model.networks.compute_pattern_outputs().items()
                ]
            )
            is_close = error <= _MAX_FEATURE_ERROR and (verification.max_difference or 0) <= _MAX_DIFFERENCE
            rejection_reason = verification.rejection_reason or ("" if is_close else "its outputs differ")
            seconds = measure_seconds(partial(workload.predict_finding, model), repeats)
            print(
                f"| {workload.title} | {backend} | {seconds:.3g} | {baseline_seconds:.3g} "
                f"| {baseline_seconds / seconds:.2f}x | {error:.1e} | {verification.max_difference} "
                f"| {f'no: {rejection_reason}' if rejection_reason else 'yes'} |",
                flush=True,
            )
            agrees &= not rejection_reason
    return agrees


def _build_keratitis_workload(is_small: bool) -> Workload:
    recipe = load_recipe(Task.FK, "demo" if is_small else "default")
    frames = cornea.draw_frames(0, 12 if is_small else 1000, range(4, 60))
    calibration = {"frame_scaling": [10, 0], "window_scaling": [1, 0], "calibrated_frames": [], "notes": []}

    def make_model(device: str) -> Detector:
        torch.manual_seed(0)
        image = ImageNetwork(recipe, build_empty_backbone).to(device).eval()
        sequence = SequenceNetwork(recipe["sequence"], image.head.width).to(device).eval()
        ood_detector = _make_permissive_detector(image.map_shapes[-1][0])
        return Detector(image, sequence, ood_detector, calibration, recipe["sequence"]["length"])

    thresholds = recipe["thresholds"] | {"sigma_per_100_frames": 0, "confident_window": 0}
    images = [_make_image(Modality.IVCM, frame) for frame in frames]
    baseline = partial(keratitis_baseline.compute_window_probabilities, frames=frames)
    return Workload(f"{len(frames):,} frames", Task.FK, make_model, thresholds, images, baseline)


def _build_eye_workload(recipe_name: str, is_small: bool) -> Workload:
    recipe = load_recipe(Task.GLAUCOMA, recipe_name)
    photograph, volume = (
        (retina.draw_photograph(Outcome.EARLY, 0), retina.draw_volume(Outcome.EARLY, 0))
        if is_small
        else eye_model.make_eye(0)
    )
    grades, branches = (Outcome.NONE, Outcome.EARLY, Outcome.ADVANCED), tuple(recipe["branches"])
    scales = {
        format_combination(selected): PlattScaling([1, 0], [1, 0]) for selected in list_combinations(branches)
    }
    calibration = Calibration(grades, branches, None, scales, 0.9, [0.5, 0.25, 0.25], Region.MACULA)

    def make_model(device: str) -> Grader:
        torch.manual_seed(0)
        modules = GraderModules(recipe, branches, len(grades))
        # Scales and heads that start at zero would hide most of the network from the comparison.
        for tensor in (*modules.encoders.parameters(), *modules.heads.state_dict().values()):
            if tensor.abs().max() < 1e-4:
                nn.init.normal_(tensor, std=max(tensor.shape) ** -0.5)
        weights = {name: tensor.numpy() for name, tensor in modules.state_dict().items()}
        for branch, width in modules.encoders.widths.items():
            weights |= _make_permissive_detector(width).to_arrays(f"familiar.{branch}.")
        return Grader(recipe, calibration, weights, device)

    images = [_make_image(Modality.FUNDUS, photograph), _make_image(Modality.OCT, volume)]
    baseline = partial(eye_baseline.compute_probabilities, photographs=[photograph], volume=volume)
    return Workload(f"One eye, `{recipe_name}`", Task.GLAUCOMA, make_model, DEFAULTS, images, baseline)


def _make_image(modality: Modality, pixels: Pixels) -> ImageInput:
    return ImageInput(modality, lambda: pixels)


def _make_permissive_detector(width: int) -> OutOfDistributionDetector:
    return OutOfDistributionDetector(
        np.zeros(width, np.float32), np.zeros((0, width), np.float32), np.full(1, np.inf)
    )


if __name__ == "__main__":
    sys.exit(main())
