"""A loaded glaucoma model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ophtha_daemon.models.bundle import Arrays
from ophtha_daemon.models.cases import ImageInput
from ophtha_daemon.models.findings import Finding, Modality, Task
from ophtha_daemon.models.glaucoma import views
from ophtha_daemon.models.glaucoma.calibration import Calibration
from ophtha_daemon.models.glaucoma.disc_branch import LOCATOR, DiscBranch
from ophtha_daemon.models.glaucoma.encoding import BATCH_SIZE, encode_discs, encode_images
from ophtha_daemon.models.glaucoma.evidence import DISC, FUNDUS
from ophtha_daemon.models.glaucoma.illustrations import render_illustrations
from ophtha_daemon.models.glaucoma.layout import EncoderLayout
from ophtha_daemon.models.glaucoma.rules import decide_outcome
from ophtha_daemon.models.glaucoma.scoring import pack_vector, score_eye
from ophtha_daemon.models.glaucoma.stored_networks import describe_networks
from ophtha_daemon.models.imaging.out_of_distribution import OUT_OF_DISTRIBUTION, OutOfDistributionDetector
from ophtha_daemon.models.scope.model_scope import copy_scope
from ophtha_daemon.models.scope.signatures import compute_photograph_signature, compute_scan_signature
from ophtha_daemon.models.tasks import Illustration, ImageFeatures, Json, Model, Thresholds
from ophtha_daemon.models.unsupported_inputs import UNSUPPORTED_MODALITY_REASONS, UNSUPPORTED_REGION_REASONS

if TYPE_CHECKING:
    from ophtha_daemon.models.glaucoma.network import GraderModules

_PREVIEW_CACHE_SIZE = 32
"""One GPU batch: 8 exams, each with a photograph and a volume of both eyes."""
_PERTURBATION_COUNT, _PERTURBATION_FACTOR = 8, 1.1
"""The factor is five times the typical int8 error in a photograph's evidence."""


class Grader(Model):
    def __init__(self, recipe: Json, calibration: Calibration, weights: Arrays, device: str) -> None:
        self.recipe, self.calibration, self._weights = recipe, calibration, weights
        branches = calibration.branches
        grid_width = len(weights[f"{DISC}.{LOCATOR}.mean"]) if DISC in branches else 0
        self._layout = EncoderLayout(recipe, branches, grid_width)
        self.networks = describe_networks(self._layout, weights, lambda: self.modules, device)
        self.disc_branch = DiscBranch(self._run_decoder) if grid_width else None
        self.ood_detectors = {
            branch: OutOfDistributionDetector.from_arrays(weights, f"familiar.{branch}.")
            for branch in views.select_reference_branches(branches)
        }
        self._previews: dict[str, views.Preview] = {}
        """By `ImageInput.preview_key`, oldest first. `render_illustrations` consumes them."""

    @cached_property
    def modules(self) -> "GraderModules":
        """The torch modules, which a model that runs from compiled networks needs only for saliency."""
        from ophtha_daemon.models.glaucoma.network import GraderModules

        modules = GraderModules(self.recipe, self.calibration.branches, len(self.calibration.grades))
        modules.assign_weights(self._weights)
        return modules

    def extract_features(self, images: Sequence[ImageInput]) -> list[ImageFeatures]:
        features = []
        for image, encoded in zip(images, self.encode_images(images), strict=True):
            features.append(self.apply_heads(encoded))
            if isinstance(preview := encoded.preview, tuple):
                features[-1] = replace(features[-1], signature=compute_photograph_signature(preview[0]))
            elif preview is not None:
                features[-1] = replace(features[-1], signature=compute_scan_signature(preview))
            if image.preview_key and encoded.preview is not None:
                self._previews[image.preview_key] = encoded.preview
                if len(self._previews) > _PREVIEW_CACHE_SIZE:
                    del self._previews[next(iter(self._previews))]
        return features

    def encode_images(self, images: Sequence[ImageInput]) -> Iterator[views.PreprocessedImage]:
        # The field's features position the disc view. int8 moves it by 0.1 %, which doubles the final error.
        exact_branch = FUNDUS if self.disc_branch else None
        for batch in batched(images, BATCH_SIZE):
            encoded = list(
                encode_images(batch, self.preprocess_image, self._layout, self.networks, exact_branch)
            )
            if branch := self.disc_branch:
                fields = {
                    image: item for image, item in zip(batch, encoded, strict=True) if item.field_of_view
                }
                discs = dict(
                    zip(fields, encode_discs(fields, branch, self._layout, self.networks), strict=True)
                )
                measured = {image: branch.measure_disc(fields[image], discs[image]) for image in fields}
                encoded = [measured.get(image, item) for image, item in zip(batch, encoded, strict=True)]
            yield from encoded

    def apply_heads(self, encoded: views.PreprocessedImage) -> ImageFeatures:
        """Compute the evidence and the out-of-distribution distance of an encoded image."""
        branches = [branch for branch in self.calibration.branches if branch in encoded.arrays]
        features = {branch: encoded.arrays[branch].mean(0, keepdims=True) for branch in branches}
        if not features:
            return ImageFeatures(rejection_reason=encoded.rejection_reason)
        evidence = {b: self.networks.run_auxiliary(f"heads.{b}", row).ravel() for b, row in features.items()}
        (reference_branch,) = views.select_reference_branches(features)
        detector = self.ood_detectors[reference_branch]
        distance = float(detector.compute_distance(features[reference_branch][0, : len(detector.mean)]))
        reason = encoded.rejection_reason or (OUT_OF_DISTRIBUTION if distance > 1 else None)
        vector = pack_vector(evidence, encoded.arrays.get(views.OUTLINES))
        return ImageFeatures(
            vector, reason, distance, encoded.quality, right_eye_score=encoded.right_eye_score
        )

    def score_eye(self, images: Sequence[ImageInput], features: Sequence[ImageFeatures]) -> Json:
        return score_eye(images, features, self.calibration)

    def find_borderline_images(
        self,
        images: Sequence[ImageInput],
        features: Sequence[ImageFeatures],
        scores: Json,
        thresholds: Thresholds,
    ) -> list[int]:
        """Many rules depend on the evidence, so it is perturbed deterministically and decided again."""
        outcome, rng = decide_outcome(scores, thresholds).outcome, np.random.RandomState(0)
        for _ in range(_PERTURBATION_COUNT):
            signs = [rng.choice((-1, 1), item.vector.shape) for item in features]
            for factor in (_PERTURBATION_FACTOR, 1 / _PERTURBATION_FACTOR):
                perturbed = [
                    replace(item, vector=item.vector * factor**sign)
                    for item, sign in zip(features, signs, strict=True)
                ]
                rescored = copy_scope(Task.GLAUCOMA, scores, self.score_eye(images, perturbed))
                if decide_outcome(rescored, thresholds).outcome is not outcome:
                    return [image["picture"] for image in scores["used"]]
        return []

    def render_illustrations(self, images: Sequence[ImageInput], finding: Finding) -> list[Illustration]:
        previews = [self._previews.pop(image.preview_key, None) for image in images]
        return render_illustrations(images, finding, previews)

    def compute_saliency(self, image: ImageInput) -> NDArray[np.float32] | None:
        from ophtha_daemon.models.glaucoma.saliency import compute_saliency  # Imports torch.

        return compute_saliency(self, image)

    def preprocess_image(self, image: ImageInput) -> views.PreprocessedImage:
        branches, region = self.calibration.branches, self.calibration.oct_region
        if all(views.BRANCH_MODALITIES[branch] is not image.modality for branch in branches):
            return views.PreprocessedImage(rejection_reason=UNSUPPORTED_MODALITY_REASONS[image.modality])
        if image.modality is Modality.OCT and image.region and image.region != region:
            return views.PreprocessedImage(rejection_reason=UNSUPPORTED_REGION_REASONS[image.region, region])
        return views.preprocess_image(image, self.recipe, branches)

    def _run_decoder(self, name: str, *inputs: NDArray[np.generic]) -> NDArray[np.float32]:
        return self.networks.run_auxiliary(f"{DISC}.{name}", *inputs)
