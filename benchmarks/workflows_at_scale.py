"""Measure the CPU time of labelling, model comparison, drift and the CSV export in a large synthetic home.

    python -m benchmarks.workflows_at_scale DIRECTORY [--exams 100000]

The first run creates the home in DIRECTORY: two eyes per exam, three cameras, an active and a shadow model,
and 5 % of exams reviewed.
"""

import argparse
import datetime
import time
from pathlib import Path

import numpy as np
from sqlalchemy import insert

from ophtha_daemon.models.findings import Task
from ophtha_daemon.monitoring import drift, drift_plot
from ophtha_daemon.store import registry, tables
from ophtha_daemon.store.database import get_current_time
from ophtha_daemon.store.home import Home
from ophtha_daemon.workflows import comparison, labelling
from ophtha_daemon.workflows.export_results import export_results

OUTCOMES = {"none": 0.7, "early": 0.1, "indeterminate": 0.15, "ungradable": 0.05}


def fill_database(session, count):
    current_time, rng = get_current_time(session), np.random.default_rng(0)
    exams, eyes = range(1, count + 1), [(n // 2 + 1, n + 1, "RL"[n % 2]) for n in range(2 * count)]

    def insert_rows(table, rows, **common_fields):
        """Keys are column names, not ORM attribute names."""
        session.execute(insert(table.__table__), [row | common_fields for row in rows])

    def get_exam_date(exam):
        return current_time.date() - datetime.timedelta((count - exam) // 100)

    rows = (
        {"key": str(n), "patient_id": f"P{n}", "date": get_exam_date(n), "is_labelled": not n % 20}
        for n in exams
    )
    priority = {"standing": tables.WorklistPriority.CLEAR}
    insert_rows(tables.Exam, rows, task="glaucoma", issuer="", **priority)
    rows = (
        {"exam_id": n, "eye": eye_key, "file": str(image), "patient_id": f"P{n}"}
        for n, image, eye_key in eyes
    )
    receipt = {"state": "in_exam", "received_at": current_time, "calling_ae": "PACS"}
    insert_rows(tables.Instance, rows, sop_instance_uid="", **receipt)
    rows = ({"exam_id": n} for n in exams)
    insert_rows(tables.Revision, rows, number=1, image_ids=[], is_requested=False, created_at=current_time)
    rows = (
        {"exam_id": n, "side": eye_key, "image_ids": [image], "is_sampled": not n % 60}
        for n, image, eye_key in eyes
        if not n % 20
    )
    diagnosis = {"outcome": "none", "marked_frames": [], "note": "", "author": "benchmark"}
    insert_rows(tables.Review, rows, **diagnosis, is_blind=True, is_current=True, created_at=current_time)

    for number, mode in enumerate(tables.Mode):
        creation_fields = {"task": Task.GLAUCOMA, "created_at": current_time}
        model = tables.RegisteredBundle(
            name=mode, version=1, sha256=mode, is_demonstration=True, **creation_fields
        )
        session.add(model)
        session.flush()
        session.add(tables.Activation(mode=mode, bundle_id=model.id, author="benchmark", **creation_fields))
        registry.set_thresholds(session, model, {}, "")
        registry.record_patients(session, model, {("sheet", f"p{n}") for n in exams[:1000]}, "training")
        common_fields = {"mode": mode, "bundle_id": model.id, "created_at": get_current_time(session)}
        outcomes = rng.choice(list(OUTCOMES), len(eyes), p=list(OUTCOMES.values())).tolist()
        results = [
            {"eye": eye_key, "series_uid": None, "finding": {"outcome": outcomes[image - 1], "reasons": []}}
            for _, image, eye_key in eyes
        ]
        rows = ({"revision_id": n, "results": results[2 * n - 2 : 2 * n]} for n in exams)
        insert_rows(tables.Analysis, rows, **common_fields, software_version="", scores=[])
        rows = (
            {
                "analysis_id": number * count + n,
                "exam_id": n,
                "side": eye_key,
                "outcome": outcome,
                "uncertainty": u,
            }
            for (n, _, eye_key), outcome, u in zip(
                eyes, outcomes, rng.random(len(eyes)).tolist(), strict=True
            )
        )
        insert_rows(tables.AnalysedEye, rows, **common_fields, task="glaucoma", is_latest=True)
        rows = (
            {
                "eye_id": number * len(eyes) + image,
                "device": f"Camera {n % 3}",
                "distance": rng.normal(0.35, 0.05),
            }
            for n, image, _ in eyes
        )
        insert_rows(tables.EyeDevice, rows, **{"modality": "fundus", "pictures": 1, "rejected": 0})


def measure_operation(name, operation):
    started = time.process_time()
    result = operation()
    print(f"{name:28}{time.process_time() - started:7.3f} s", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--exams", type=int, default=100_000)
    arguments = parser.parse_args()
    if not arguments.directory.exists():
        with Home.create(arguments.directory, {}).database.begin_write() as session:
            fill_database(session, arguments.exams)
    home = Home(arguments.directory)
    with home.database.begin_read() as session:
        measure_operation("next exams to label", lambda: labelling.list_candidates(session, home.settings))
        measure_operation(
            "the same, with none left", lambda: labelling.list_candidates(session, home.settings, Task.FK)
        )
        measure_operation("how many remain", lambda: labelling.count_unreviewed(session))
        measure_operation("comparison", lambda: comparison.compare_models(session, Task.GLAUCOMA))
        device_drifts = measure_operation("drift of both models", lambda: drift.compute_drift(session))
    measure_operation("one device's plot", lambda: drift_plot.render_plot(device_drifts[0]))
    measure_operation(
        "results as CSV", lambda: export_results(home, home.directory / "results.csv", None, None, None)
    )


if __name__ == "__main__":
    main()
