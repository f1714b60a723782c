"""Splits and folds in which no patient or image appears in two parts."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from ophtha_daemon.datasets.dataset import DICOM_SOURCE, REVIEWS, Dataset, Exclusion, group_items
from ophtha_daemon.datasets.name_parsing import normalise_text, strip_issuer
from ophtha_daemon.models.cases import Case, Split, select_labelled_cases
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.models.task_registry import TASK_SPECS

SPLIT_FRACTIONS = {Split.TRAINING: 0.6, Split.VALIDATION: 0.2, Split.TEST: 0.2}
_HINT = "Add patients, or identify them in a label sheet if the summary merged several into one."
_SERIAL_NUMBER = re.compile(r"\d{1,4}")
_DISEASES = {Task.GLAUCOMA: "glaucoma", Task.FK: "filaments"}


def get_stable_split(patient: str) -> Split:
    """Hash the ID, so that no label, other data or seed moves `patient`. The algorithm must not change."""
    bucket = int.from_bytes(hashlib.sha256(normalise_text(strip_issuer(patient)).encode()).digest()[:8]) % 5
    return Split.TRAINING if bucket < 3 else Split.VALIDATION if bucket == 3 else Split.TEST


def describe_missing_labels(task: Task, eyes: Iterable[tuple[Split, Outcome]]) -> str:
    """Describe the labels that training still requires beyond `eyes`, or return an empty string."""
    counts = Counter((split, label.is_diseased) for split, label in eyes if label.is_definite)
    missing = []
    for split in Split:
        min_count = TASK_SPECS[task].min_patients_per_class.get(split, 0)
        deficits = [
            f"{count} eye{'s' * (count > 1)} {which} {_DISEASES[task]}"
            for which, is_diseased in (("with", True), ("without", False))
            if (count := min_count - counts[split, is_diseased]) > 0
        ]
        if deficits or not counts[split, True] + counts[split, False]:
            missing.append(f"the {split} split lacks {' and '.join(deficits) or '1 eye'}")
    if not missing:
        return ""
    return (
        f"There are too few labels to train on: {'; '.join(missing)}. Review more patients: "
        "by their IDs, 3 in 5 go to training, 1 to validation and 1 to the test."
    )


def split_cases(dataset: Dataset, seed: int) -> dict[Split, list[Case]]:
    """Use the splits that each source defines, and draw the undefined ones from its training cases.

    A patient with cases in two splits is assigned to the first in `Split`, so held-out data stays unseen.
    """
    named: dict[Split, list[list[Case]]] = {split: [] for split in Split}
    sources_naming: dict[Split | None, set[str]] = defaultdict(set)
    assigned, unassigned = _assign_stable_splits(dataset)
    for patient in unassigned:
        split = min((case.split or Split.TRAINING for case in patient), key=list(Split).index)
        named[split].append(patient)
        sources_naming[split].add(patient[0].source)

    pools: dict[tuple[Split, ...], list[list[Case]]] = defaultdict(list)
    for patient in named[Split.TRAINING]:
        open_splits = (s for s in Split if s is Split.TRAINING or patient[0].source not in sources_naming[s])
        pools[tuple(open_splits)].append(patient)
    splits = {split: [case for patient in named[split] for case in patient] for split in Split}
    splits[Split.TRAINING] = []
    for requested, patients in pools.items():
        fractions = {split: SPLIT_FRACTIONS[split] for split in requested}
        fractions[Split.TRAINING] += 1 - sum(fractions.values())
        for split, cases in _assign_stratified(patients, fractions, seed).items():
            splits[split] += cases
    splits = {split: assigned[split] + splits[split] for split in Split}

    task = dataset.cases[0].images[0].modality.task
    labels = ((split, case.label) for split, cases in splits.items() for case in cases)
    if dataset.stable_sources and (missing := describe_missing_labels(task, labels)):
        raise OphthaError(missing)
    _check_trainable(splits[Split.TRAINING])
    if empty := [split for split, cases in splits.items() if not select_labelled_cases(cases)]:
        raise OphthaError(f"There are too few patients for the {empty[0]} split. {_HINT}")
    return splits


def build_folds(dataset: Dataset, fold_count: int, seed: int) -> list[dict[Split, list[Case]]]:
    """Return folds that test every case once, ignoring `Case.split`."""
    patients = _group_patients(dataset, dataset.cases)
    if len(patients) < max(fold_count, 6):
        raise OphthaError(f"{len(patients)} patients are too few for {fold_count} folds. {_HINT}")
    parts = _assign_stratified(patients, dict.fromkeys(range(fold_count), 1 / fold_count), seed)
    return [
        _build_fold(dataset, [case for part in parts if part != fold for case in parts[part]], test, seed)
        for fold, test in parts.items()
    ]


def build_source_folds(dataset: Dataset, seed: int) -> list[dict[Split, list[Case]]]:
    """Return one fold per source with labels. The source is its test split, and `Case.split` is ignored.

    A patient who is also in the test source, by ID or by a shared image, is excluded from the other splits.
    Short serial numbers do not link sources: most public data sets number their patients from 1.
    """
    sources = group_items(dataset.cases, lambda case: case.source)
    tested = [source for source, cases in sources.items() if select_labelled_cases(cases)]
    if len(tested) < 2:
        raise OphthaError(f"--by source needs at least 2 DATA arguments with labels, and has {len(tested)}.")
    patients = _group_patients(dataset, dataset.cases, link_serial_numbers=False)
    folds = []
    for source in tested:
        others = [case for cases in patients if all(c.source != source for c in cases) for case in cases]
        if shared_count := len(dataset.cases) - len(sources[source]) - len(others):
            dataset.add_assumption(
                f"Cases that are not trained on when {source} is left out, "
                f"because it has the same patient ID or image: {shared_count}."
            )
        folds.append(_build_fold(dataset, others, sources[source], seed))
    return folds


def _build_fold(dataset: Dataset, others: list[Case], test: list[Case], seed: int) -> dict[Split, list[Case]]:
    fractions = {Split.TRAINING: 0.8, Split.VALIDATION: 0.2}
    splits = _assign_stratified(_group_patients(dataset, others), fractions, seed)
    _check_trainable(splits[Split.TRAINING])
    return splits | {Split.TEST: test}


def _assign_stable_splits(dataset: Dataset) -> tuple[dict[Split, list[Case]], list[list[Case]]]:
    """Return the cases that have a stable split, and the remaining cases grouped by patient.

    A reviewed patient's split also applies to their cases from other sources. If the data set includes
    reviews, a patient with no `Case.split` is assigned by ID too, because they may be reviewed later.
    """
    assigned: dict[Split, list[Case]] = {split: [] for split in Split}
    unassigned = []
    identities = sorted(dataset.find_aliases(dataset.cases), reverse=True)
    in_headers = {dataset.find_root(key): key[1] for key in identities if key[0] == DICOM_SOURCE}
    for patient in _group_patients(dataset, dataset.cases):
        stable = {case.split for case in patient if case.source in dataset.stable_sources and case.split}
        if not stable and REVIEWS in dataset.stable_sources and not any(case.split for case in patient):
            ids = (in_headers.get(dataset.find_root(case.patient_key), case.patient) for case in patient)
            stable = {get_stable_split(min(ids))}
        if not stable:
            unassigned.append(patient)
            continue
        split = min(stable, key=list(Split).index)
        for case in patient:
            if case.source in dataset.stable_sources and case.split not in (split, None):
                reason = f"its patient, in the {case.split} split, seems to be one of the {split} split too"
                if (exclusion := Exclusion(case.name, reason)) not in dataset.exclusions:
                    dataset.exclusions.append(exclusion)
            else:
                assigned[split].append(case)
    return assigned, unassigned


def _group_patients(
    dataset: Dataset, cases: Sequence[Case], *, link_serial_numbers: bool = True
) -> list[list[Case]]:
    """Group `cases` by patient, merging equal IDs across sources, which may be from one hospital."""
    merged = Dataset()
    for case in cases:
        merged.merge_patients(case.patient_key, dataset.find_root(case.patient_key))
        if link_serial_numbers or not _SERIAL_NUMBER.fullmatch(case.patient):
            merged.merge_patients(case.patient_key, ("", strip_issuer(case.patient)))
    return merged.group_by_patient(cases)


def _check_trainable(cases: Sequence[Case]) -> None:
    classes = {case.label.is_diseased for case in select_labelled_cases(cases)}
    if len(classes) < 2:
        missing = "healthy" if True in classes else "diseased"
        raise OphthaError(f"Training needs healthy and diseased eyes, and has no {missing} one. {_HINT}")


def _assign_stratified[Part: Hashable](
    patients: Sequence[list[Case]], fractions: Mapping[Part, float], seed: int
) -> dict[Part, list[Case]]:
    """Assign each patient to the part that is furthest below its fraction of the patient's stratum.

    A stratum is a source and the patient's rarest label. Ties go to the part that is least full overall.
    """
    frequency = Counter(case.label for patient in patients for case in patient)
    strata: dict[tuple[str, bool, str], list[list[Case]]] = defaultdict(list)
    # Sort by digest, so that the result is independent of row order and directory names.
    ordered = sorted(patients, key=lambda cases: min(p.digest for case in cases for p in case.images))
    for index in np.random.default_rng(seed).permutation(len(ordered)):
        cases = ordered[index]
        rarest = min(cases, key=lambda case: (not case.is_labelled, frequency[case.label], case.label))
        strata[rarest.label, rarest.is_sequence, rarest.source].append(cases)

    parts: dict[Part, list[Case]] = {part: [] for part in fractions}
    totals: Counter[Part] = Counter()
    for members in strata.values():
        counts: Counter[Part] = Counter()
        for cases in members:
            # The offset gives every part one patient of a stratum before any part gets a second.
            part = min(fractions, key=lambda p: ((counts[p] + 0.1) / fractions[p], totals[p] / fractions[p]))
            parts[part] += cases
            counts[part] += 1
            totals[part] += 1
    return parts
