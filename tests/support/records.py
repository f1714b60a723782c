"""Helpers that insert reviews and model results directly into the database, without inference."""

import itertools

from sqlalchemy import func, select

from ophtha_daemon.datasets.splits import get_stable_split
from ophtha_daemon.models.findings import Modality, Outcome, Task
from ophtha_daemon.store import eye_results, registry, review_rules, reviews
from ophtha_daemon.store.database import get_current_time
from ophtha_daemon.store.tables import (
    Activation,
    AnalysedEye,
    Analysis,
    Exam,
    EyeDevice,
    Instance,
    InstanceState,
    Mode,
    RegisteredBundle,
    ReviewPurpose,
    Revision,
)


def iter_patients(split):
    return (
        patient for number in itertools.count() if get_stable_split(patient := f"SECRET{number}") == split
    )


def add_review(
    harness,
    exam_id,
    is_blind=True,
    is_sampled=False,
    marked=(),
    note="",
    author="reviewer",
    purpose=None,
    **outcomes,
):
    """`outcomes` is keyed by eye. `marked` has (image index within the eye, frame number) pairs."""
    purpose = ReviewPurpose(purpose or ("labelling" if is_sampled else "clinical"))
    with harness.home.database.begin_write() as session:
        ids_by_eye = eye_results.group_image_ids_by_eye(session, exam_id)
        results = eye_results.get_result_outcomes(session, session.get(Exam, exam_id), ids_by_eye)
        for eye_key, outcome in outcomes.items():
            image_ids, history = ids_by_eye[eye_key], reviews.list_reviews(session, exam_id)
            own_reviews = review_rules.list_own_reviews(history, ids_by_eye, eye_key, author, purpose)
            diagnosis = reviews.Diagnosis(
                eye_key=eye_key,
                outcome=Outcome(outcome),
                image_ids=image_ids,
                replaces=own_reviews[-1].id if own_reviews else None,
                is_blind=is_blind,
                is_sampled=is_sampled,
                marked_frames=[(image_ids[index], frame) for index, frame in marked],
                note=note,
                purpose=purpose,
                displayed_outcome=results.get(eye_key),
            )
            reviews.add_review(session, exam_id, diagnosis, author)


def receive_reviewed(harness, *images, **review_options):
    """Receive, close and review one exam. Return its ID."""
    harness.receive_images(*images)
    harness.close_exams()
    with harness.home.database.begin_read() as session:
        exam_id = session.scalar(select(func.max(Exam.id)))
    add_review(harness, exam_id, **review_options)
    return exam_id


def add_model(harness, name, mode=Mode.ACTIVE, trained_on=()):
    """Register a glaucoma model without bundle files, and activate it in `mode`."""
    with harness.home.database.begin_write() as session:
        creation_fields = {"task": Task.GLAUCOMA, "created_at": get_current_time(session)}
        model = RegisteredBundle(name=name, version=1, sha256=name, is_demonstration=False, **creation_fields)
        session.add(model)
        session.flush()
        session.add(Activation(mode=mode, bundle_id=model.id, author="test", **creation_fields))
        registry.set_thresholds(session, model, {}, "")
        registry.record_patients(session, model, {("a sheet", patient) for patient in trained_on}, "training")
    return model


def add_exams(harness, count, date=None):
    """Insert `count` closed right-eye glaucoma exams with patient IDs p1, p2, ... Return the exam IDs."""
    with harness.home.database.begin_write() as session:
        first, current_time = 1 + (session.scalar(select(func.max(Exam.id))) or 0), get_current_time(session)
        numbers = range(first, first + count)
        session.add_all(
            Exam(key=str(n), task=Task.GLAUCOMA, patient_id=f"p{n}", issuer="", date=date) for n in numbers
        )
        session.flush()
        common_fields = {
            "state": InstanceState.IN_EXAM,
            "received_at": current_time,
            "calling_ae": "PACS",
            "eye": "R",
        }
        session.add_all(
            Instance(exam_id=n, file=str(n), sop_instance_uid=str(n), patient_id=f"p{n}", **common_fields)
            for n in numbers
        )
        session.add_all(
            Revision(exam_id=n, number=1, image_ids=[], is_requested=False, created_at=current_time)
            for n in numbers
        )
    return list(numbers)


def add_results(harness, model, exam_ids, outcomes, mode=Mode.ACTIVE, device="Camera", **series):
    """Insert one result per exam. `series` may contain `distances` and `uncertainties`."""
    distances, uncertainties = (
        series.get(name, itertools.repeat(0.3)) for name in ("distances", "uncertainties")
    )
    with harness.home.database.begin_write() as session:
        revisions = dict(session.execute(select(Revision.exam_id, Revision.id)).all())
        creation_fields = {"mode": mode, "bundle_id": model.id, "created_at": get_current_time(session)}
        analyses = [
            Analysis(
                revision_id=revisions[exam_id], software_version="", scores=[], results=[], **creation_fields
            )
            for exam_id in exam_ids
        ]
        session.add_all(analyses)
        session.flush()
        session.add_all(
            AnalysedEye(
                analysis_id=analysis.id,
                exam_id=exam_id,
                eye_key="R",
                task=Task.GLAUCOMA,
                outcome=Outcome(outcome),
                uncertainty=uncertainty,
                is_latest=True,
                devices=[
                    EyeDevice(
                        device=device, modality=Modality.FUNDUS, image_count=1, rejected=0, distance=distance
                    )
                ],
                **creation_fields,
            )
            for analysis, exam_id, outcome, distance, uncertainty in zip(
                analyses, exam_ids, outcomes, distances, uncertainties, strict=False
            )
        )
