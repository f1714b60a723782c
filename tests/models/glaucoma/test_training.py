from dataclasses import replace

import numpy as np
import pytest
import torch

from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Modality, Outcome, Region, Task
from ophtha_daemon.models.glaucoma import evaluator
from ophtha_daemon.models.glaucoma.encoding import encode_images
from ophtha_daemon.models.glaucoma.labels import STAGED
from ophtha_daemon.models.glaucoma.network import Encoders
from ophtha_daemon.models.glaucoma.views import make_low_resolution_copy, preprocess_image
from ophtha_daemon.models.recipes import load_recipe
from ophtha_daemon.models.runtime.backbones import build_empty_backbone
from tests.models.glaucoma.phantom_cases import make_case, make_image, make_photograph, make_volume

NONE, EARLY, ADVANCED = STAGED


def remove_stage(eye):
    return eye if eye.label is NONE else replace(eye, label=Outcome.GLAUCOMA)


def test_fusion_detects_a_grade_visible_only_in_oct(train_model, cohort):
    def make_oct_only_case(grade, seed):
        return make_case(grade, seed, make_photograph(NONE, seed), make_volume(grade, seed))

    loaded_model = train_model([make_oct_only_case(eye.label, int(eye.patient)) for eye in cohort])
    scored = loaded_model.score_cases(
        [make_oct_only_case(STAGED[seed % 3], seed) for seed in range(600, 615)]
    )
    assert all(eye.finding.outcome is eye.case.label and eye.finding.used for eye in scored)
    metrics = evaluator.evaluate_cases(scored, 0).metrics
    assert metrics["fundus_oct_vessels_kappa"].value == 1
    assert metrics["fundus_vessels_kappa"].value < 0.5
    assert loaded_model.predict_finding(make_photograph(NONE, 600)).outcome is Outcome.INDETERMINATE


def test_training_without_stages_or_oct_gives_a_binary_fundus_model(train_model, cohort):
    loaded_model = train_model([replace(remove_stage(eye), images=eye.images[:1]) for eye in cohort])
    assert loaded_model.predict_finding(make_photograph(NONE, 620)).outcome is NONE
    finding = loaded_model.predict_finding(make_photograph(ADVANCED, 620), make_volume(NONE, 620))
    assert finding.outcome is Outcome.GLAUCOMA
    assert "trained without OCT volumes" in finding.notes[0]
    assert loaded_model.predict_finding(make_volume(NONE, 620)).reasons == (
        "the model was trained without OCT volumes",
    )


def test_partial_labels_and_mixed_modalities_train_together(train_model, cohort):
    selections = (slice(2), slice(2), slice(1), slice(1, 2))
    mixed = [replace(eye, images=eye.images[selections[index % 4]]) for index, eye in enumerate(cohort)]
    loaded_model = train_model([*map(remove_stage, mixed[:15]), *mixed[15:]])
    for grade in STAGED:
        assert (
            loaded_model.predict_finding(
                make_photograph(grade, 621), make_volume(grade, 621)
            ).details.predicted_grade
            is grade
        )


def test_bundle_accepts_only_its_training_region(train_model, cohort):
    regions = [Region.MACULA] * 3 + [Region.DISC] * 39
    loaded_model = train_model(
        [
            replace(eye, images=(replace(eye.images[1], region=region),))
            for eye, region in zip(cohort, regions, strict=True)
        ]
    )
    assert any("3 other volumes" in caution for caution in loaded_model.trained.model_warnings)
    assert loaded_model.predict_finding(make_volume(EARLY, 622, Region.DISC)).outcome is EARLY
    assert loaded_model.predict_finding(make_volume(EARLY, 622, Region.MACULA)).outcome is Outcome.UNGRADABLE


def test_too_few_eyes_to_calibrate_never_give_a_grade(train_model, cohort):
    loaded_model = train_model(cohort[:8])
    assert any("Too few eyes to calibrate" in caution for caution in loaded_model.trained.model_warnings)
    finding = loaded_model.predict_finding(*cohort[0].images)
    assert finding.outcome is Outcome.INDETERMINATE
    assert "too few eyes" in finding.reasons[0]


def test_random_labels_give_near_zero_branch_weights(train_model, cohort):
    """Heads can memorise any labels, so this fails if calibration uses a head that trained on the eye."""
    labels = np.random.default_rng(0).permutation(len(cohort))
    loaded_model = train_model(
        [replace(eye, label=cohort[other].label) for eye, other in zip(cohort, labels, strict=True)]
    )
    assert max(loaded_model.trained.calibration["trust"].values()) < 0.1
    assert all(loaded_model.predict_finding(*eye.images).outcome is not NONE for eye in cohort[:9])


def test_training_is_deterministic(train_model, cohort, loaded_model):
    again = train_model(cohort).trained
    assert again.calibration == loaded_model.trained.calibration
    assert all(
        np.array_equal(array, again.weights[name]) for name, array in loaded_model.trained.weights.items()
    )


def test_the_paper_recipe_trains_every_branch_for_a_few_steps(train_model, cohort):
    smaller = ["fundus.size=64", "vessels.size=32", "oct.size=32", "oct.channels=8", "contrastive.batch=4"]
    briefer = ["contrastive.max_steps=2", "evidential.epochs=3", "contrastive.widths=[32, 16]"]
    random_init = ["backbone.name=test_resnet", "backbone.pretrained=false"]
    loaded_model = train_model(cohort[:16], *smaller, *briefer, *random_init, recipe="paper")
    for branch in ("fundus", "oct", "vessels"):
        assert loaded_model.trained.weights[f"encoders.{branch}.backbone.bn1.num_batches_tracked"] == 2
    scores = loaded_model.score_images(*cohort[20].images)
    assert sum(scores["combinations"]["fundus+oct+vessels"]) == pytest.approx(1)


def test_single_b_scans_disable_only_the_oct_branch(train_model, cohort):
    scans = [make_image(Modality.OCT, eye.images[1].load()[:1]) for eye in cohort]
    loaded_model = train_model(
        [replace(eye, images=(eye.images[0], scan)) for eye, scan in zip(cohort, scans, strict=True)]
    )
    assert "The oct branch was left out" in loaded_model.trained.model_warnings[0]
    assert loaded_model.predict_finding(make_photograph(EARLY, 623), make_volume(NONE, 623)).outcome is EARLY
    with pytest.raises(OphthaError, match=r"rejected as: .* \(42\)"):
        train_model([replace(eye, images=(scan,)) for eye, scan in zip(cohort, scans, strict=True)])


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_mambaout"])
def test_other_backbone_families_encode_consistently(name):
    recipe = load_recipe(Task.GLAUCOMA, "demo", [f"backbone.name={name}"])
    encoders = Encoders(recipe, ["oct"], build_empty_backbone)
    prepared = preprocess_image(scans := make_volume(NONE, 1), recipe, ["oct"])
    (encoded,) = encode_images([scans], lambda _: prepared, encoders.layout, encoders.as_networks("cpu"))
    assert encoded.arrays["oct"].shape == (2, encoders.widths["oct"])
    direct = encoders.get_encoder("oct")(torch.from_numpy(prepared.arrays["oct"]), is_layered=True)
    assert encoded.arrays["oct"] == pytest.approx(direct.detach().numpy(), abs=1e-5)


def test_insufficient_data_error_states_the_requirement(train_model, cohort):
    with pytest.raises(OphthaError, match="3 eyes with glaucoma and 3 without"):
        train_model(cohort[:4])


@pytest.mark.parametrize(
    "override", ["branches=['retina']", "branches=[]", "oct.region=fovea", "oct.size=64", "fundus.centre=0"]
)
def test_invalid_recipe_raises_a_recipe_error(train_model, cohort, override):
    with pytest.raises(OphthaError, match="In the recipe"):
        train_model(cohort, override)


def test_low_resolution_copies_reduce_sensitivity_to_resolution(train_model, cohort):
    photographs = [replace(eye, images=eye.images[:1]) for eye in cohort]
    settings = ["branches=['fundus']", "fundus.profile=0", "fundus.disc_widths=[0.05]"]
    originals = [make_photograph(EARLY, seed) for seed in range(630, 636)]

    def measure_shift(copies):
        model = train_model(photographs, *settings, f"contrastive.coarse_copies={copies}").model
        sharp, coarse = (
            model.encode_images(originals),
            model.encode_images(list(map(make_low_resolution_copy, originals))),
        )
        compress = model.modules.heads["fundus"].compressor
        gaps = [
            compress(torch.from_numpy(a.arrays["fundus"].mean(0)))
            - compress(torch.from_numpy(b.arrays["fundus"].mean(0)))
            for a, b in zip(sharp, coarse, strict=True)
        ]
        return torch.stack(gaps).mean(0).norm()

    assert measure_shift(12) < measure_shift(0) / 2
