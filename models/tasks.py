"""The protocols that each task's package implements, so that callers are independent of the task.

Inference has one path: `Model.extract_features` preprocesses and encodes images, and `predict_eye` calls
`Model.score_eye` and `Rules.decide_outcome`. Features and scores are stored for reuse.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from ophtha_daemon.models.cases import Case, ImageInput, Pixels
from ophtha_daemon.models.findings import Finding, Task
from ophtha_daemon.models.task_registry import TASK_SPECS

if TYPE_CHECKING:
    from ophtha_daemon.models.bundle import Bundle
    from ophtha_daemon.models.evaluation.results import Evaluation, OperatingPoint
    from ophtha_daemon.models.runtime.networks import Networks

Json = dict[str, Any]
Thresholds = Mapping[str, float]


@dataclass(frozen=True)
class ImageFeatures:
    """The features of one image. They depend only on that image, the bundle and the backend."""

    vector: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    """One-dimensional. A rejected image may have one, so that validation can score its prediction."""
    rejection_reason: str | None = None
    """Set if the image is unreadable, of poor quality or out of distribution."""
    distance: float = 0.0
    """The distance from the training images; above 1 is out of distribution."""
    quality: float = 0.0
    """Ranks the usable images of one eye; higher is better."""
    signature: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    """A short description of the image's appearance, by which images of one camera are recognised."""
    right_eye_score: float = 0.0
    """From -1, for a photograph whose anatomy is clearly a left eye's, to 1 for a right eye's."""


@dataclass(frozen=True)
class Illustration:
    """An RGB image for the PDF, at most 768 pixels wide, rendered from input `image_index`."""

    image_index: int
    caption: str
    pixels: Pixels
    overlay: Pixels | None = None
    """`pixels` with a heat map or outlines, at the same size."""
    source_scale: float | None = None
    """Source pixels per illustration pixel, horizontally."""


@dataclass(frozen=True)
class ScoredCase:
    case: Case
    scores: Json
    finding: Finding


@dataclass(frozen=True)
class TrainingRun:
    seed: int
    checkpoints: Path
    """The run's own directory. Training resumes from any checkpoints in it."""
    cache: Path
    """Preprocessed images and frozen features, shared between runs and safe to delete."""


@dataclass(frozen=True)
class TrainingResult:
    """The inputs of `Trainer.load_model` other than the recipe. Contains no per-patient data."""

    weights: dict[str, NDArray[Any]]
    calibration: Json
    thresholds: dict[str, float]
    model_warnings: tuple[str, ...] = ()
    """Limitations to show to users, such as insufficient calibration data."""
    unused_sources: frozenset[str] = frozenset()
    """The sources whose labels trained nothing, so that their devices and ages are not known to the model."""


class Model(Protocol):
    networks: "Networks"

    @property
    def backend(self) -> str:
        """The value of the current `InferenceBackend`."""
        return self.networks.backend

    def extract_features(self, images: Sequence[ImageInput]) -> list[ImageFeatures]:
        """Preprocess and encode `images` in bounded memory. Bad input sets `rejection_reason`."""

    def score_eye(self, images: Sequence[ImageInput], features: Sequence[ImageFeatures]) -> Json:
        """Return calibrated, threshold-independent scores for one eye, without loading pixels."""

    def find_borderline_images(
        self,
        images: Sequence[ImageInput],
        features: Sequence[ImageFeatures],
        scores: Json,
        thresholds: Thresholds,
    ) -> list[int]:
        """Return the indices of the images whose rounding error could change the outcome."""

    def render_illustrations(self, images: Sequence[ImageInput], finding: Finding) -> list[Illustration]:
        """Return at most four images that explain `finding`, the most informative first."""

    def compute_saliency(self, image: ImageInput) -> NDArray[np.float32] | None:
        """Return the evidence of disease over the whole of `image`: rows x columns, from 0 to 1."""


class Trainer(Protocol):
    """A task's `trainer` module."""

    def check_recipe(self, recipe: Json) -> None:
        """Raise `OphthaError` for an invalid value, before training starts."""

    def train_model(
        self, training: Sequence[Case], validation: Sequence[Case], recipe: Json, run: TrainingRun
    ) -> TrainingResult:
        """Fit and calibrate on `training` and `validation`. Test cases are never passed."""

    def load_model(self, bundle: "Bundle", device: str) -> Model:
        """Return the model on the eager float32 backend."""


class Rules(Protocol):
    """A task's `rules` module, which does not import torch."""

    THRESHOLDS: Mapping[str, str]
    """Each threshold's name and meaning."""

    def check_thresholds(self, thresholds: Thresholds) -> None:
        """Raise `OphthaError` for a value out of range."""

    def decide_outcome(self, scores: Json, thresholds: Thresholds) -> Finding: ...


class Evaluator(Protocol):
    """A task's `evaluator` module, which computes metrics from scored cases."""

    def evaluate_cases(self, scored: Sequence[ScoredCase], seed: int) -> "Evaluation": ...

    def compute_operating_points(
        self, scored: Sequence[ScoredCase], thresholds: Thresholds
    ) -> list["OperatingPoint"]:
        """Vary the task's main threshold, with the other `thresholds` fixed."""


def get_trainer(task: Task) -> Trainer:
    return cast(Trainer, import_module(f"{TASK_SPECS[task].package}.trainer"))


def get_rules(task: Task) -> Rules:
    return cast(Rules, import_module(f"{TASK_SPECS[task].package}.rules"))


def get_evaluator(task: Task) -> Evaluator:
    return cast(Evaluator, import_module(f"{TASK_SPECS[task].package}.evaluator"))


def load_model(bundle: "Bundle", device: str) -> Model:
    """Load `bundle` on the fastest verified backend for `device`."""
    model = get_trainer(bundle.manifest.task).load_model(bundle, device)
    model.networks.select_backend(bundle)
    return model
