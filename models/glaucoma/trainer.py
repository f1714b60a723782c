"""Training a glaucoma model, and loading one from a bundle."""

from collections.abc import Sequence

from ophtha_daemon.models.bundle import Bundle
from ophtha_daemon.models.cases import Case
from ophtha_daemon.models.glaucoma.calibration import Calibration
from ophtha_daemon.models.glaucoma.grader import Grader
from ophtha_daemon.models.tasks import Json, TrainingResult, TrainingRun


def check_recipe(recipe: Json) -> None:
    from ophtha_daemon.models.glaucoma.recipe import check_recipe

    check_recipe(recipe)


def train_model(
    training: Sequence[Case], validation: Sequence[Case], recipe: Json, run: TrainingRun
) -> TrainingResult:
    from ophtha_daemon.models.glaucoma.training import train_model  # Imports the training libraries.

    return train_model(training, validation, recipe, run)


def load_model(bundle: Bundle, device: str) -> Grader:
    calibration = Calibration.from_json(bundle.manifest.calibration)
    return Grader(bundle.manifest.recipe, calibration, bundle.load_weights(), device)
