"""Phantom cases, and a helper that trains and loads a model on them."""

import hashlib
from dataclasses import dataclass, replace

import torch

from ophtha_daemon.demo.phantoms import retina
from ophtha_daemon.models.bundle import Bundle, Manifest
from ophtha_daemon.models.cases import Case, ImageInput
from ophtha_daemon.models.findings import Modality, Task
from ophtha_daemon.models.glaucoma import rules, trainer
from ophtha_daemon.models.glaucoma.grader import Grader
from ophtha_daemon.models.glaucoma.labels import STAGED
from ophtha_daemon.models.recipes import load_recipe
from ophtha_daemon.models.tasks import ScoredCase, TrainingResult, TrainingRun


def make_image(modality, pixels, region=None):
    return ImageInput(
        modality, lambda: pixels, region=region, digest=hashlib.sha256(pixels.tobytes()).hexdigest()
    )


def make_photograph(grade, seed, **options):
    return make_image(Modality.FUNDUS, retina.draw_photograph(grade, seed, **options))


def make_masked_photograph(grade, seed):
    """Some seeds give a left eye, and some a circle that the frame truncates."""
    eye, rows = "RL"[seed % 2], slice(60, -60) if seed % 5 == 4 else slice(None)
    pixels, mask = (
        draw(grade, seed, eye)[rows].copy() for draw in (retina.draw_photograph, retina.draw_mask)
    )
    return replace(make_image(Modality.FUNDUS, pixels), load_mask=lambda: mask, mask_digest=f"{grade}{seed}")


def make_volume(grade, seed, region=None, **options):
    return make_image(Modality.OCT, retina.draw_volume(grade, seed, **options), region)


def make_case(label, seed, *images):
    return Case("phantoms", str(seed), str(seed), label, images, is_phantom=True)


def make_cohort(seeds):
    return [
        make_case(grade := STAGED[seed % 3], seed, make_photograph(grade, seed), make_volume(grade, seed))
        for seed in seeds
    ]


@dataclass
class TrainedModel:
    trained: TrainingResult
    model: Grader
    bundle: Bundle

    def score_images(self, *images):
        return self.model.score_eye(images, self.model.extract_features(images))

    def predict_finding(self, *images):
        return rules.decide_outcome(self.score_images(*images), self.trained.thresholds)

    def score_cases(self, cases):
        scores = [self.score_images(*case.images) for case in cases]
        return [
            ScoredCase(case, case_scores, rules.decide_outcome(case_scores, self.trained.thresholds))
            for case, case_scores in zip(cases, scores, strict=True)
        ]


def train_model(cases, directory, cache, recipe="demo", overrides=()):
    torch.manual_seed(0)
    recipe, cut = load_recipe(Task.GLAUCOMA, recipe, overrides), len(cases) * 3 // 4
    trained = trainer.train_model(
        cases[:cut], cases[cut:], recipe, TrainingRun(0, directory / "checkpoints", cache)
    )
    manifest = Manifest("test", 1, Task.GLAUCOMA, recipe, trained.calibration, trained.thresholds, True)
    bundle = Bundle.write_directory(directory / "bundle", manifest, trained.weights, "")
    return TrainedModel(trained, trainer.load_model(bundle, "cpu"), bundle)
