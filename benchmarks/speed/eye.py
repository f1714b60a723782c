"""Time glaucoma exams in a worker with a loaded model, against the baseline pipeline on the same files.

`default` trains on phantoms with masks, so that it measures discs; `paper` has random weights. Every backend
is set explicitly and timed.
"""

import re
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from pydicom import dcmread
from safetensors.numpy import load_file, save_file
from sqlalchemy import select

from benchmarks.speed import eye_baseline, eye_model
from benchmarks.speed.eye_exams import DEFAULT_EXAM, EXAMS, ensure_exam_directory
from benchmarks.speed.measure import Row, measure_seconds
from ophtha_daemon.analysis.worker import Worker
from ophtha_daemon.core.processes import SPAWN
from ophtha_daemon.demo.objects import Study, create_uid
from ophtha_daemon.intake.receipt import receive_file
from ophtha_daemon.models.backends import InferenceBackend
from ophtha_daemon.models.bundle import COMPILED, Bundle
from ophtha_daemon.models.cases import ImageInput
from ophtha_daemon.models.findings import Modality, Task
from ophtha_daemon.models.glaucoma import trainer
from ophtha_daemon.models.glaucoma.grader import Grader
from ophtha_daemon.models.glaucoma.labels import STAGED
from ophtha_daemon.models.runtime.device import list_compiled_backends
from ophtha_daemon.models.tasks import Model
from ophtha_daemon.store import queue, registry
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Analysis, Exam, Revision
from tests.models.glaucoma.phantom_cases import make_case, make_masked_photograph, make_volume, train_model

_REPEATS = 3


def run_benchmark(work_directory: Path, quick: bool) -> Iterator[Row]:
    for recipe in ("default",) if quick else ("default", "paper"):
        titles = list(EXAMS) if recipe == "default" and not quick else [DEFAULT_EXAM]
        exams = [ensure_exam_directory(work_directory, title) for title in titles]
        model = _prepare_model(work_directory / recipe, exams[0])
        repeats = {
            exam: _REPEATS if exam.name == DEFAULT_EXAM and recipe == "default" else 1 for exam in exams
        }
        baselines = [measure_seconds(partial(_run_baseline, model, exam), repeats[exam]) for exam in exams]
        for backend in list_compiled_backends("cpu"):
            selected = exams if backend is InferenceBackend.OPENVINO_INT8 else exams[:1]
            with ProcessPoolExecutor(1, SPAWN) as process:  # Isolates the worker's peak memory.
                timings = process.submit(_measure_worker, work_directory / recipe, backend, selected).result()
            for title, baseline, (seconds, peak) in zip(titles, baselines, timings, strict=False):
                target, note = 4 if title == DEFAULT_EXAM else None, f"{backend}; peak {peak:,.0f} MB"
                yield (Row(f"{title}, `{recipe}`", seconds, "plain pipeline", baseline, target, note))


def _prepare_model(directory: Path, exam: Path) -> Grader:
    """Cache a bundle, its int8 ranges and compiled networks in `directory`. Return the eager model."""
    if not (directory / "bundle").exists():
        create_bundle = (
            _train_measuring_bundle if directory.name == "default" else eye_model.create_random_bundle
        )
        create_bundle(directory / "bundle", directory.name)
    bundle = Bundle.from_directory(directory / "bundle")
    model = trainer.load_model(bundle, "cpu")
    if not (directory / "ranges").exists():
        photograph, volume = (dcmread(file).pixel_array for file in sorted(exam.iterdir()))
        images = [ImageInput(Modality.FUNDUS, lambda: photograph), ImageInput(Modality.OCT, lambda: volume)]
        with model.networks.record_ranges() as ranges:
            model.extract_features(images * 4)  # With fewer samples, a network would stay in float32.
        save_file(ranges, directory / "ranges")
    model.networks.select_backend(bundle)
    for backend in list_compiled_backends("cpu"):
        # Compile in this process, to exclude compilation from the worker's peak memory.
        _set_backend(model, backend, directory)
    return model


def _train_measuring_bundle(directory: Path, recipe_name: str) -> None:
    cases = [
        make_case(
            grade, seed, make_masked_photograph(grade, seed), make_volume(grade, seed, shape=(24, 992, 512))
        )
        for seed, grade in enumerate(STAGED * 8)
    ]
    overrides = ["disc.steps=300", "contrastive.coarse_copies=0"]
    train_model(cases, directory.parent, directory.parent / "cache", recipe_name, overrides)


def _set_backend(model: Model, backend: InferenceBackend, directory: Path) -> None:
    ranges = load_file(directory / "ranges") if backend is InferenceBackend.OPENVINO_INT8 else {}
    model.networks.set_backend(backend, ranges, directory / "bundle" / COMPILED)


def _run_baseline(model: Grader, exam: Path) -> None:
    images = [dcmread(file) for file in sorted(exam.iterdir())]
    photographs, scans = ([i.pixel_array for i in images if i.Modality == kind] for kind in ("OP", "OPT"))
    volume = np.stack(scans) if len(scans) > 1 else next(iter(scans), None)
    eye_baseline.compute_probabilities(model, photographs, volume)


def _measure_worker(
    directory: Path, backend: InferenceBackend, exams: Sequence[Path]
) -> list[tuple[float, float]]:
    """Return (seconds from exam closing to stored reports, peak megabytes) for every exam."""
    with TemporaryDirectory(dir=directory) as temporary_directory:
        settings = {"site": {"demonstration": True}, "grouping": {"quiet_seconds": 0}}
        home = Home.create(Path(temporary_directory, "home"), settings)
        bundle = Bundle.from_directory(
            Path(shutil.copytree(directory / "bundle", Path(temporary_directory, "bundle")))
        )
        with home.database.begin_write() as session:
            registry.activate_bundle(session, home, registry.register_bundle(session, home, bundle))
        bundle.move_compiled(home.bundles / bundle.sha256)
        worker = Worker(home)
        _set_backend(worker.models.refresh_models()[Task.GLAUCOMA].model, backend, directory)
        timings = []
        for exam in exams:
            seconds = median(_measure_analysis(home, worker, exam) for _ in range(_REPEATS))
            peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
            timings.append((seconds, int(peak[0]) / 1024))
    return timings


def _measure_analysis(home: Home, worker: Worker, exam: Path) -> float:
    """Time the analysis of `exam` under a new patient ID and new UIDs, so that no features are reused."""
    study = Study(create_uid()[-16:])
    for file in sorted(exam.iterdir()):
        image, path = dcmread(file), home.spool.make_temporary_path()
        image.PatientID, image.StudyInstanceUID = study.patient_id, study.uid
        image.SOPInstanceUID = create_uid()
        image.save_as(path, enforce_file_format=True)
        receive_file(home, path, "SPEED")
    del image
    queue.close_quiet_exams(home.database, home.settings)
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    seconds = measure_seconds(worker.process_next_batch)
    with home.database.begin_read() as session:
        exam_id = session.scalars(select(Exam.id).filter_by(patient_id=study.patient_id)).one()
        (result,) = session.scalars(select(Analysis).join(Revision).filter_by(exam_id=exam_id)).one().results
    assert not result["finding"]["rejected"], result["finding"]["rejected"]
    return seconds
