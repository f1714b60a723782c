"""Training a glaucoma model: branch selection, encoding and fitting."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import nn

from ophtha_daemon.models.cases import Case, ImageInput, select_labelled_cases
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Modality, Outcome, Region
from ophtha_daemon.models.glaucoma import cross_fitting, views
from ophtha_daemon.models.glaucoma.cached_encoding import VIEWS, CachedEncoder, build_caches
from ophtha_daemon.models.glaucoma.disc_training import (
    MIN_MASK_COUNT,
    fit_vcdr_thresholds,
    list_masked_images,
    train_disc_decoders,
)
from ophtha_daemon.models.glaucoma.evidence import BRANCHES, DISC, FUNDUS, OCT
from ophtha_daemon.models.glaucoma.fitting import Example, fit_heads
from ophtha_daemon.models.glaucoma.heads import Head
from ophtha_daemon.models.glaucoma.labels import MIN_EYES_PER_CLASS, build_allowed_mask, select_grades
from ophtha_daemon.models.glaucoma.network import Encoders, build_heads
from ophtha_daemon.models.glaucoma.recipe import check_recipe
from ophtha_daemon.models.glaucoma.rules import PLURALS
from ophtha_daemon.models.glaucoma.stages import train_encoder
from ophtha_daemon.models.glaucoma.views import BRANCH_MODALITIES, PreprocessedImage, preprocess_image
from ophtha_daemon.models.progress import map_in_threads
from ophtha_daemon.models.runtime.backbones import load_pretrained_backbone
from ophtha_daemon.models.tasks import Json, TrainingResult, TrainingRun
from ophtha_daemon.models.training.loop import get_training_device

_DATA_REQUIREMENT = (
    f"usable pictures of at least {MIN_EYES_PER_CLASS} eyes with glaucoma and {MIN_EYES_PER_CLASS} without"
)


def train_model(
    training: Sequence[Case], validation: Sequence[Case], recipe: Json, run: TrainingRun
) -> TrainingResult:
    """With a frozen backbone the heads are cheap, so they are cross-fitted on all eyes.

    Otherwise `training` fits the networks and `validation` calibrates them.
    """
    check_recipe(recipe)
    is_frozen, all_cases = recipe["backbone"]["frozen"], [*training, *validation]
    labelled = select_labelled_cases(all_cases)
    cases = cross_fitting.select_comparable_cases(labelled) if is_frozen else labelled
    fit_cases = cases if is_frozen else select_labelled_cases(training)
    region = _find_majority_region(cases, Region(recipe[OCT]["region"]))
    requested = [branch for branch in BRANCHES if branch in recipe["branches"]]
    available = {b: [c for c in fit_cases if _select_images(c, [b], region)] for b in requested}
    branches, masked = _select_trainable_branches(available), list_masked_images(all_cases)
    if FUNDUS in branches and _can_train_disc_branch(recipe, len(masked)):
        branches.append(DISC)
    images = [_select_images(case, branches, region) for case in cases]
    grades = select_grades(case.label for case, group in zip(fit_cases, images, strict=False) if group)

    encoders, heads = Encoders(recipe, branches, load_pretrained_backbone).to(get_training_device()), {}
    if not is_frozen:
        heads = build_heads(encoders.widths, 1, len(grades), recipe)
        pairs = [
            (image, case.label) for case, group in zip(fit_cases, images, strict=False) for image in group
        ]
        _train_encoders(encoders, heads, pairs, grades, recipe, run)
    encoder, decoders = CachedEncoder(encoders, recipe, run), None
    if DISC in branches:
        decoders = train_disc_decoders(encoder, encoders.layout.grid_width, masked, recipe[DISC], run)
    encode = partial(encoder.encode_images, decoders=decoders)
    encoded = iter(encode([image for group in images for image in group]))
    examples = [
        Example(case, [next(encoded) for _ in group], is_held_out=index >= len(fit_cases))
        for index, (case, group) in enumerate(zip(cases, images, strict=True))
    ]
    reasons = Counter(filter(None, (image.rejection_reason for item in examples for image in item.images)))
    usable = {branch: [item.case for item in examples if item.is_usable(branch)] for branch in branches}
    trainable = _select_trainable_branches(usable, reasons)
    if DISC in branches and DISC not in trainable:
        raise OphthaError("The masks gave no plausible outlines. Check them, or pass --set disc.steps=0.")
    nuisance = _measure_resolution_shift(encode, images, examples, recipe) if is_frozen else {}
    examples = [item for item in examples if any(item.aggregate_features(b) is not None for b in trainable)]
    if is_frozen:
        source_count = len(cross_fitting.list_transfer_groups([example.case for example in examples]))
        heads = build_heads(encoders.widths, 1 + cross_fitting.FOLD_COUNT + source_count, len(grades), recipe)
    heads = {branch: heads[branch] for branch in trainable}
    field_width = encoders.get_encoder(branches[0]).width if is_frozen else None
    fitted = fit_heads(heads, examples, nuisance, grades, region, recipe, run, field_width)

    warnings = _list_warnings(
        dropped_branches=[branch for branch in requested if available[branch] and branch not in trainable],
        incomparable_count=len(labelled) - len(cases),
        has_unused_masks=bool(masked and not decoders),
        region=region if OCT in trainable else None,
        cases=cases,
        rejection_reasons=reasons,
        image_count=sum(map(len, images)),
    )
    network, thresholds = nn.ModuleDict({"encoders": encoders}), fitted.thresholds
    if decoders:
        network[DISC] = decoders
        thresholds = thresholds | fit_vcdr_thresholds(all_cases, masked, encode)
    weights = {name: tensor.cpu().numpy() for name, tensor in network.state_dict().items()} | fitted.weights
    unused = frozenset(case.source for case in labelled) - {case.source for case in cases}
    return TrainingResult(
        weights, fitted.calibration, thresholds, (*warnings, *fitted.model_warnings), unused
    )


def _can_train_disc_branch(recipe: Json, mask_count: int) -> bool:
    return bool(
        recipe["backbone"]["frozen"] and mask_count >= MIN_MASK_COUNT and recipe.get(DISC, {}).get("steps")
    )


def _list_warnings(
    *,
    dropped_branches: Sequence[str],
    incomparable_count: int,
    has_unused_masks: bool,
    region: Region | None,
    cases: Sequence[Case],
    rejection_reasons: Counter[str],
    image_count: int,
) -> list[str]:
    """Describe the data that trained nothing. `region` is None for a model without an OCT branch."""
    warnings = [f"The {name} branch was left out: it needs {_DATA_REQUIREMENT}." for name in dropped_branches]
    if incomparable_count:
        warnings.append(
            f"{incomparable_count} eyes did not train the grades, "
            "since their source lacks one of the classes."
        )
    if has_unused_masks:
        warnings.append(
            f"It measures no discs: that needs {MIN_MASK_COUNT} masks, a frozen backbone and disc.steps."
        )
    if region and (
        count := sum(image.region not in (None, region) for case in cases for image in case.images)
    ):
        warnings.append(f"The model knows OCT of one region ({region}); {count} other volumes were left out.")
    if rejection_reasons:
        warnings.append(
            f"{rejection_reasons.total()} of {image_count} training images failed the quality checks "
            f"and took no part in calibration. Commonest: {_format_top_reasons(rejection_reasons)}."
        )
    return warnings


def _measure_resolution_shift(
    encode: Callable[[Sequence[ImageInput]], list[PreprocessedImage]],
    images: Sequence[Sequence[ImageInput]],
    examples: Sequence[Example],
    recipe: Json,
) -> dict[str, torch.Tensor]:
    """Eyes with glaucoma are older and give blurrier photographs, so resolution is a confounder."""
    photographs = [
        (image, encoded)
        for group, example in zip(images, examples, strict=True)
        for image, encoded in zip(group, example.images, strict=True)
        if image.modality is Modality.FUNDUS and not encoded.rejection_reason
    ]
    photographs.sort(key=lambda pair: -pair[1].quality)
    best = photographs[: recipe["contrastive"].get("coarse_copies", 0)]
    copies = encode([views.make_low_resolution_copy(image) for image, _ in best])
    changes = defaultdict(list)
    for (_, sharp), coarse in zip(best, copies, strict=True):
        for branch in coarse.arrays.keys() & BRANCHES:
            changes[branch].append((coarse.arrays[branch] - sharp.arrays[branch]).mean(0))
    return {branch: torch.from_numpy(np.stack(rows)) for branch, rows in changes.items()}


def _train_encoders(
    encoders: Encoders,
    heads: dict[str, Head],
    labelled: Sequence[tuple[ImageInput, Outcome]],
    grades: Sequence[Outcome],
    recipe: Json,
    run: TrainingRun,
) -> None:
    caches = build_caches(VIEWS, list(heads), recipe, run)

    def preprocess_batch(batch: Sequence[ImageInput]) -> list[np.ndarray]:
        return list(map_in_threads(lambda image: preprocess_image(image, recipe, heads).to_record(), batch))

    def load_record(image: ImageInput) -> np.ndarray:
        return caches[image.modality].load_array(image, is_mapped=True)

    for modality, cache in caches.items():
        images = [image for image, _ in labelled if image.modality is modality]
        cache.compute_missing(f"Preparing {PLURALS[modality]}", images, preprocess_batch)

    def train_branch(branch: str) -> None:
        group = [pair for pair in labelled if branch in (load_record(pair[0]).dtype.names or ())]

        def load_views(index: int) -> np.ndarray:
            return np.array(load_record(group[index][0])[branch][0])

        allowed = torch.tensor(build_allowed_mask((label for _, label in group), grades)).float()
        encoder = encoders.get_encoder(branch)
        train_encoder(branch, encoder, heads[branch], load_views, allowed, recipe["contrastive"], run)

    for branch in heads:
        train_branch(branch)


def _find_majority_region(cases: Sequence[Case], default: Region) -> Region:
    volumes = [image for case in cases for image in case.images if image.modality is Modality.OCT]
    return statistics.mode(volume.region or default for volume in volumes) if volumes else default


def _select_images(case: Case, branches: Sequence[str], region: Region) -> list[ImageInput]:
    """Return the images that one of `branches` takes, without volumes of another region."""
    images = [image for image in case.images if image.modality in map(BRANCH_MODALITIES.get, branches)]
    return [image for image in images if image.modality is not Modality.OCT or image.region in (None, region)]


def _select_trainable_branches(eyes: dict[str, list[Case]], reasons: Counter[str] | None = None) -> list[str]:
    """A branch needs eyes of both classes, or the presence of its image would predict the label."""
    healthy = {branch: sum(case.label is Outcome.NONE for case in group) for branch, group in eyes.items()}
    if branches := [b for b in eyes if min(healthy[b], len(eyes[b]) - healthy[b]) >= MIN_EYES_PER_CLASS]:
        return branches
    hint = f"Images were rejected as: {_format_top_reasons(reasons)}" if reasons else "Add more labelled eyes"
    raise OphthaError(f"Training needs {_DATA_REQUIREMENT}. {hint}.")


def _format_top_reasons(reasons: Counter[str]) -> str:
    return ", ".join(f"{reason.partition(';')[0]} ({count})" for reason, count in reasons.most_common(3))
