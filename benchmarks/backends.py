"""Compares a bundle's compiled backend with eager float32: time per image, and outcomes.

    python -m benchmarks.backends BUNDLE DATA... [--backend NAME] [--device DEVICE]

BUNDLE is a directory in a home's `bundles/`. DATA is as for `ophtha validate`. Times include decoding and
the quality checks. Few eyes lie at any one threshold, so each case is also decided under random thresholds.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import numpy as np

from ophtha_daemon.datasets.sources import load_dataset
from ophtha_daemon.models import tasks
from ophtha_daemon.models.backend_comparison import compare_findings
from ophtha_daemon.models.backends import InferenceBackend
from ophtha_daemon.models.bundle import BACKEND_PREFIX, COMPILED, Bundle, select_by_prefix
from ophtha_daemon.models.keratitis.rules import scale_odds
from ophtha_daemon.models.prediction import predict_eye

RANDOM_THRESHOLD_SETS = 100


def sample_thresholds(thresholds, rng):
    return {
        name: scale_odds(value, np.exp(rng.uniform(-3, 3))) if 0 < value < 1 else value
        for name, value in thresholds.items()
    }


def count_changed_outcomes(model, rules, thresholds, images, features, float32_features):
    expected, uncorrected = (
        rules.decide_outcome(model.score_eye(images, rows), thresholds).outcome
        for rows in (float32_features, features)
    )
    prediction = predict_eye(
        model, rules, thresholds, images, features, lambda indices: [float32_features[i] for i in indices]
    )
    return {
        "decisions": 1,
        "changed by the backend alone": int(uncorrected is not expected),
        "borderline": int(bool(prediction.recomputed_indices)),
        "changed as reported": int(prediction.finding.outcome is not expected),
    }


def compare_with_float32(bundle, cases, backend=None, device="cpu"):
    fitted, rng = bundle.manifest.thresholds, np.random.default_rng(0)
    model, rules = tasks.load_model(bundle, device), tasks.get_rules(bundle.manifest.task)
    if backend:
        arrays = select_by_prefix(f"{BACKEND_PREFIX}{backend}/", bundle.load_verifications()[1])
        model.networks.set_backend(backend, arrays, bundle.directory / COMPILED)
    counts, seconds, finding_pairs = {"fitted": Counter(), "random": Counter()}, Counter(), []

    eager_model = tasks.get_trainer(bundle.manifest.task).load_model(bundle, device)

    for item in (model, eager_model):  # Excludes lazy loading from the times.
        item.extract_features(cases[0].images[:1])

    def extract_features(model, images):
        start_time = time.perf_counter()
        features = model.extract_features(images)
        seconds[model.backend] += time.perf_counter() - start_time
        return features

    for case in cases:
        features, float32_features = (extract_features(item, case.images) for item in (model, eager_model))
        scores = [model.score_eye(case.images, rows) for rows in (float32_features, features)]
        finding_pairs.append([rules.decide_outcome(case_scores, fitted) for case_scores in scores])
        random_sets = [sample_thresholds(fitted, rng) for _ in range(RANDOM_THRESHOLD_SETS)]
        for thresholds in (fitted, *random_sets):
            counts["fitted" if thresholds is fitted else "random"].update(
                count_changed_outcomes(model, rules, thresholds, case.images, features, float32_features)
            )
    image_count = sum(len(case.images) for case in cases)
    for name, total in seconds.items():
        ratio = seconds[InferenceBackend.FLOAT32] / total
        print(
            f"{name}: {1000 * total / image_count:.1f} ms per image over {image_count} images, {ratio:.2f}x"
        )
    verification = compare_findings(model.backend, *zip(*finding_pairs, strict=True))
    print(f"Change in probability: mean {verification.mean_difference}, max {verification.max_difference}")
    for name, count in counts.items():
        print(f"With {name} thresholds:", dict(count))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--backend", type=InferenceBackend, help="by default, the one that serves")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    bundle = Bundle.from_directory(arguments.bundle)
    cases = load_dataset(bundle.manifest.task, arguments.data).cases
    compare_with_float32(bundle, cases, arguments.backend, arguments.device)


if __name__ == "__main__":
    main()
