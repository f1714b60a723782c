"""A revision's inputs, and its stored analyses."""

from collections.abc import Iterable, Sequence

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session, undefer

from ophtha_daemon.core.results import EyeResult
from ophtha_daemon.models.findings import Finding, GlaucomaDetails, Outcome
from ophtha_daemon.store.database import get_current_time, is_among
from ophtha_daemon.store.eye_results import update_worklist_fields
from ophtha_daemon.store.tables import AnalysedEye, Analysis, Delivery, EyeDevice, Instance, Mode, Revision

_COPIED_COLUMNS = (
    *("mode", "bundle_id", "threshold_set_id", "software_version", "backend"),
    *("scores", "study_attributes", "failure"),
)


def find_revision(session: Session, revision_id: int | None) -> Revision | None:
    """Return None if a later revision has replaced this one, or its patient was purged."""
    return session.get(Revision, revision_id)


def list_instances(session: Session, instance_ids: Iterable[int]) -> Sequence[Instance]:
    """Return the instances in ID order, with their fingerprints loaded."""
    query = select(Instance).where(is_among(Instance.id, instance_ids)).options(undefer(Instance.fingerprint))
    return session.scalars(query.order_by(Instance.id)).all()


def has_removed_instances(session: Session, revision: Revision) -> bool:
    """Return whether an input of `revision` has left its exam."""
    ids = session.scalars(select(Instance.id).where(Instance.exam_id == revision.exam_id))
    return not set(ids).issuperset(revision.image_ids)


def store_analysis(
    session: Session, analysis: Analysis, eyes: Iterable[tuple[EyeResult, list[EyeDevice]]]
) -> None:
    """Insert `analysis` with one `AnalysedEye` for each of `eyes`. The caller holds the exam's lock."""
    previous_eyes = update(AnalysedEye).filter_by(mode=analysis.mode).values(is_latest=False)
    if analysis.mode is Mode.SHADOW:
        same_model = {"mode": Mode.SHADOW, "bundle_id": analysis.bundle_id}
        session.execute(delete(Analysis).filter_by(revision_id=analysis.revision_id, **same_model))
        previous_eyes = previous_eyes.filter_by(**same_model)
    analysis.created_at = get_current_time(session)
    session.add(analysis)
    session.flush()
    exam = analysis.revision.exam
    session.execute(previous_eyes.filter_by(exam_id=exam.id))
    for result, devices in eyes:
        probability, outcome = _get_disease_probability(result.finding), result.finding.outcome
        ambiguity = 0 if probability is None else min(probability, 1 - probability, 0.499)
        eye = AnalysedEye(
            analysis_id=analysis.id,
            exam_id=exam.id,
            eye_key=result.eye_key,
            task=exam.task,
            mode=analysis.mode,
            bundle_id=analysis.bundle_id,
            outcome=outcome,
            probability=probability,
            uncertainty=ambiguity + 0.5 * (outcome is Outcome.INDETERMINATE),
            is_latest=True,
            created_at=analysis.created_at,
            devices=devices,
        )
        session.add(eye)
    if analysis.mode is Mode.ACTIVE:
        _mark_contradicted_instances(session, exam.id, [result for result, _ in eyes])
    update_worklist_fields(session, exam)


def list_previous_analyses(revision: Revision) -> list[Analysis]:
    """Return the reported analyses of the exam's revisions before `revision`, oldest first."""
    previous = (row for row in revision.exam.revisions if row.number < revision.number)
    return [analysis for row in previous if (analysis := row.reported_analysis)]


def copy_previous_analysis(session: Session, revision: Revision) -> Analysis:
    """Return a transient copy, for `revision`, of the previous analysis with all of its measurements."""
    source = list_previous_analyses(session.get_one(Revision, revision.id))[-1]
    return Analysis(
        revision_id=revision.id,
        results=source.unfiltered_results or source.results,
        **{name: getattr(source, name) for name in _COPIED_COLUMNS},
    )


def store_signed_analysis(session: Session, analysis: Analysis, priority: int) -> None:
    """Insert the result of `copy_previous_analysis`. The caller holds the exam's lock.

    It takes over the `AnalysedEye` rows of its source, so that statistics count each eye once. The exam's
    pending deliveries precede its own, so they are raised to `priority`.
    """
    analysis.created_at = get_current_time(session)
    session.add(analysis)
    session.flush()
    exam, source = analysis.revision.exam, list_previous_analyses(analysis.revision)[-1]
    session.execute(update(AnalysedEye).filter_by(analysis_id=source.id).values(analysis_id=analysis.id))
    deliveries = update(Delivery).where(Delivery.exam_id == exam.id, Delivery.priority > priority)
    session.execute(deliveries.where(Delivery.delivered_at.is_(None)).values(priority=priority))
    update_worklist_fields(session, exam)


def _mark_contradicted_instances(session: Session, exam_id: int, results: Sequence[EyeResult]) -> None:
    """Give the instances the eye keys of `results`, so that reviews and results cover the same images."""
    instances = update(Instance).filter_by(exam_id=exam_id)
    session.execute(instances.where(Instance.contradicted_eye.is_not(None)).values(contradicted_eye=None))
    for result in results:
        if eye := result.contradicted_eye:
            is_member = Instance.sop_instance_uid.in_(
                [source[0].sop_instance_uid for source in result.sources]
            )
            session.execute(instances.where(is_member).values(contradicted_eye=eye))


def _get_disease_probability(finding: Finding) -> float | None:
    if finding.details is None or finding.outcome is Outcome.UNGRADABLE:
        return None
    if isinstance(finding.details, GlaucomaDetails):
        return 1 - finding.details.fused.probabilities[Outcome.NONE]
    return finding.details.exam_score
