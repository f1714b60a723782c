"""Webhook alerts. Each has a key that is raised once, and none identifies a patient."""

import datetime
from collections.abc import Collection, Iterator, Mapping

from sqlalchemy import CompoundSelect, delete, exists, func, select, union
from sqlalchemy.orm import Session

from ophtha_daemon.core.settings import Settings
from ophtha_daemon.core.sign_offs import SignOff
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.models.task_registry import TASK_SPECS, URGENT_TASKS
from ophtha_daemon.store import audit, leases, queue, registry, tables
from ophtha_daemon.store.database import Database, acquire_lock, get_current_time, is_among
from ophtha_daemon.store.tables import Alert, Analysis, Delivery, Exam, Instance, Job, Revision
from ophtha_daemon.store.watch_tables import has_held_files

FK_RESULT, FK_UNREPORTED, FK_HELD, STUCK, DRIFT = "fk_result", "fk_unreported", "fk_held", "stuck", "drift"
MODEL = "model"

_IS_REPORT = Analysis.mode == tables.Mode.ACTIVE
_IS_PENDING = Delivery.state == tables.DeliveryState.PENDING
_IS_CURRENT_JOB = Job.priority < queue.OLD_EXAM_PENALTY
_IS_CURRENT_DELIVERY = Delivery.priority < queue.OLD_EXAM_PENALTY


def raise_result_alert(
    session: Session, settings: Settings, job: Job, analysis: Analysis, contradicted: SignOff | None = None
) -> None:
    """Call in the result's transaction, under the exam's lock.

    Unchanged outcomes raise no new alert, except once per sign-off that a new finding has `contradicted`.
    """
    outcomes, spec = audit.list_outcomes(analysis), TASK_SPECS[analysis.revision.exam.task]
    is_urgent = spec.is_urgent and job.priority < queue.OLD_EXAM_PENALTY
    if settings.monitoring.webhook_url and is_urgent and set(outcomes) != {spec.outcomes[0]}:
        eyes = sorted(f"{result['eye']} {result['finding']['outcome']}" for result in analysis.results)
        text = f"Keratitis exam {job.exam_id}: {', '.join(dict.fromkeys(outcomes))}."
        key = f"{FK_RESULT} {job.exam_id} {eyes}"
        if contradicted:
            key, text = f"{key} {contradicted.number}", f"{text} The finding is newer than the sign-off."
        elif session.scalar(select(exists().where(Alert.exam_id == job.exam_id, Alert.key.startswith(key)))):
            return
        _add_alert(session, key, FK_RESULT, text, job.exam_id)


def raise_due_alerts(database: Database, settings: Settings) -> None:
    timeout_seconds = settings.monitoring.stuck_seconds
    duration = f"{timeout_seconds / 60:.0f} min"
    with database.begin_read() as session:
        before = leases.get_time_after(session, -timeout_seconds)
        late = [exam for exam in iter_unreported_urgent_exams(session, settings) if exam[2] <= before]
        hold_ids = _list_urgent_holds(session, settings, before)
        stalls = dict(_iter_stalls(session, settings, duration))
        is_late = is_among(Alert.exam_id, [exam_id for exam_id, *_ in late])
        raised = set(session.scalars(select(Alert.key).where(is_late)))
    with database.begin_write() as session:
        acquire_lock(session, "alerts")
        for exam_id, revision, _ in late:
            if (key := f"{FK_UNREPORTED} {exam_id} {revision}") not in raised:
                text = f"Keratitis exam {exam_id} has no report in the PACS after {duration}."
                _add_alert(session, key, FK_UNREPORTED, text, exam_id)
        for hold_id in hold_ids:
            text = f"Keratitis images are not analysed until a person settles hold {hold_id}."
            _add_alert(session, f"{FK_HELD} {hold_id}", FK_HELD, text)
        # A stall alert is added with a delay, and deleted if the work progresses before it is sent.
        session.execute(delete(Alert).where(Alert.alert_type == STUCK, Alert.key.not_in(stalls)))
        for key, text in stalls.items():
            _add_alert(session, key, STUCK, text, delay=timeout_seconds)


def update_condition_alerts(
    session: Session, alert_type: str, texts: Mapping[str, str], unresolved_keys: Collection[str]
) -> None:
    """Raise the text of each key in `texts`, once while the key stays in `unresolved_keys`."""
    acquire_lock(session, "alerts")
    raised = set()
    for alert in session.scalars(select(Alert).where(Alert.alert_type == alert_type)):
        if (key := alert.key.split()[1]) in unresolved_keys:
            raised.add(key)
        else:
            session.delete(alert)
    for key in texts.keys() - raised:
        _add_alert(
            session, f"{alert_type} {key} {get_current_time(session).isoformat()}", alert_type, texts[key]
        )


def iter_unreported_urgent_exams(
    session: Session, settings: Settings
) -> Iterator[tuple[int, int, datetime.datetime]]:
    """Yield (exam ID, last delivered revision, first receipt) for current instances in no delivered SR."""
    is_unsent = _IS_PENDING, Delivery.delivered_at.is_(None), Delivery.report_type == "SR"
    unfinished: CompoundSelect[int] = union(
        select(Exam.id).where(Exam.changed_at.is_not(None)),
        select(Job.exam_id).where(Job.task.in_(URGENT_TASKS), _IS_CURRENT_JOB),
        select(Delivery.exam_id).where(*is_unsent, _IS_CURRENT_DELIVERY),
    )
    is_current = queue.is_current(session, Exam, settings)
    exams = select(Exam.id).where(Exam.id.in_(unfinished), Exam.task.in_(URGENT_TASKS), is_current)
    is_waiting = exists().where(
        *is_unsent, Delivery.exam_id == Revision.exam_id, Delivery.revision == Revision.number
    )
    reported = select(Revision).join(Analysis).where(Revision.exam_id.in_(exams), _IS_REPORT, ~is_waiting)
    latest = {revision.exam_id: revision for revision in session.scalars(reported.order_by(Revision.number))}
    first_receipts = select(Instance.exam_id, func.min(Instance.received_at)).group_by(Instance.exam_id)
    for exam_id, since in session.execute(first_receipts.where(Instance.exam_id.in_(exams))).all():
        assert exam_id
        if (revision := latest.get(exam_id)) is None:
            yield exam_id, 0, since
        elif late := session.execute(
            first_receipts.where(Instance.exam_id == exam_id, ~is_among(Instance.id, revision.image_ids))
        ).first():
            yield exam_id, revision.number, late[1]


def _list_urgent_holds(session: Session, settings: Settings, before: datetime.datetime) -> list[int | None]:
    holds = select(Instance.hold_id).where(
        Instance.state == tables.InstanceState.HELD,
        Instance.modality.in_([modality for modality in Modality if modality.task in URGENT_TASKS]),
        Instance.received_at <= before,
        queue.is_current(session, Instance, settings),
    )
    return list(session.scalars(holds.distinct()))


def _iter_stalls(session: Session, settings: Settings, duration: str) -> Iterator[tuple[str, str]]:
    """Yield the key and text of an alert for each queue with current work. Progress changes the key."""
    tasks = registry.get_active_bundles(session).keys() & queue.list_permitted_tasks(settings)
    has_jobs = (exists().where(*queue.is_runnable(task), _IS_CURRENT_JOB) for task in (None, *tasks))
    if any(session.scalar(select(condition)) for condition in has_jobs):
        progress = session.scalar(select(Analysis.id).where(_IS_REPORT).order_by(Analysis.id.desc()).limit(1))
        yield f"queue {progress}", f"Exams are waiting, and none has been analysed for {duration}."
    undelivered = select(Delivery.destination, func.min(Delivery.id)).where(
        _IS_PENDING,
        Delivery.delivered_at.is_(None) | (Delivery.error != ""),  # Not those that only await commitment.
        _IS_CURRENT_DELIVERY,
        ~tables.is_on_hold(Delivery.exam_id),
        ~has_held_files(Delivery.exam_id),
    )
    for name, first in session.execute(undelivered.group_by(Delivery.destination)).all():
        yield f"outbox {name} {first}", f"A report has waited for {name} for {duration}."


def _add_alert(
    session: Session, key: str, alert_type: str, text: str, exam_id: int | None = None, delay: float = 0
) -> None:
    """Add an alert that is due after `delay` seconds, unless `key` exists."""
    if session.get(Alert, key) is None:
        alert = Alert(key=key, alert_type=alert_type, exam_id=exam_id, text=text)
        alert.created_at = alert.due_at = leases.get_time_after(session, delay)
        session.add(alert)
