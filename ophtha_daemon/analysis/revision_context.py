"""What the database holds for a revision before it is reported: its inputs, sign-offs and predecessors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ophtha_daemon.analysis import priors
from ophtha_daemon.core.results import deserialize_results
from ophtha_daemon.core.sign_offs import SignOff, select_current_sign_offs
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.reports import codes
from ophtha_daemon.reports.content import PreviousReport, ReplacedRevision
from ophtha_daemon.reports.messages import format_count
from ophtha_daemon.store import leases, queue, registry, revisions, visits
from ophtha_daemon.store.database import Session, get_current_time
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.sign_off_queries import list_sign_offs
from ophtha_daemon.store.tables import Analysis, Instance, Job, RegisteredBundle, Revision, ThresholdSet

_ORDERING_DELAY_SECONDS = 1


@dataclass(frozen=True)
class RevisionContext:
    revision: Revision
    instances: Sequence[Instance]
    bundle: RegisteredBundle
    thresholds: ThresholdSet
    replaces: ReplacedRevision | None
    sign_offs: Sequence[SignOff]
    """Those that are current as of `revision`, newest first."""
    displayed_outcomes: Mapping[str, Outcome]
    """The model's outcomes that the newest signer saw, by eye key."""
    has_result: bool
    """A previous revision was analysed successfully."""
    queue_seconds: float

    @property
    def rejected_uids(self) -> set[str]:
        """The SOP Instance UIDs of the images whose measurements any of `sign_offs` rejects."""
        eyes = (eye for sign_off in self.sign_offs for eye in sign_off.eyes if eye.is_measurement_rejected)
        rejected_ids = {image_id for eye in eyes for image_id in eye.image_ids}
        return {row.sop_instance_uid for row in self.instances if row.id in rejected_ids}


def load_context(home: Home, job: Job, bundle: RegisteredBundle | None = None) -> RevisionContext | None:
    """Return None if the revision of `job` no longer exists, or must wait for a signed one before it.

    `bundle` is None for a signed revision, which has the model and thresholds of the previous report.
    """
    with home.database.begin_read() as session:
        if (revision := revisions.find_revision(session, job.revision_id)) is None:
            return None
        if not queue.is_behind_signed_revision(revision):
            return _build_context(session, revision, bundle)
    with home.database.begin_write() as session:
        if claimed := queue.lock_claimed_job(session, job):
            leases.release_lease(
                session, claimed, count_attempt=False, retry_delay_seconds=_ORDERING_DELAY_SECONDS
            )
    return None


def _build_context(session: Session, revision: Revision, bundle: RegisteredBundle | None) -> RevisionContext:
    analyses = revisions.list_previous_analyses(revision)
    if bundle:
        thresholds: ThresholdSet | None = registry.get_current_thresholds(session, bundle)
    else:
        bundle, thresholds = analyses[-1].bundle, analyses[-1].threshold_set
    assert bundle and thresholds
    instances = revisions.list_instances(session, revision.image_ids)
    is_signed = any(row.is_signed for row in revision.exam.revisions)
    history = list_sign_offs(session, revision.exam_id) if is_signed else []
    sign_offs = _select_as_of(history, revision)
    displayed = [row for row in analyses if sign_offs and row.revision.number < sign_offs[0].revision]
    results = deserialize_results(displayed[-1].results) if displayed else []
    study_uids = {row.study_uid for row in instances}
    return RevisionContext(
        revision=revision,
        instances=instances,
        bundle=bundle,
        thresholds=thresholds,
        replaces=_describe_previous(session, revision, thresholds, history, study_uids) if analyses else None,
        sign_offs=sign_offs,
        displayed_outcomes={result.eye_key: result.finding.outcome for result in results},
        has_result=any(not analysis.failure for analysis in analyses),
        queue_seconds=(get_current_time(session) - revision.created_at).total_seconds(),
    )


def _select_as_of(history: Sequence[SignOff], revision: Revision) -> list[SignOff]:
    signed = [sign_off for sign_off in history if sign_off.revision <= revision.number]
    return select_current_sign_offs(signed, set(revision.image_ids))


def _describe_previous(
    session: Session,
    revision: Revision,
    thresholds: ThresholdSet,
    history: Sequence[SignOff],
    study_uids: set[str],
) -> ReplacedRevision:
    """A revision replaces the previous report and ended sign-offs, and never a current sign-off."""
    analyses = revisions.list_previous_analyses(revision)
    previous = analyses[-1].revision
    before, now = _select_as_of(history, previous), _select_as_of(history, revision)
    retained_numbers = {sign_off.revision for sign_off in now}
    listed_numbers = {previous.number, *(sign_off.revision for sign_off in before)}
    reports = []
    for analysis in analyses:
        if (number := analysis.revision.number) in listed_numbers - retained_numbers:
            reports += _list_reports(analysis, study_uids)
        elif number in retained_numbers and revision.is_signed:
            addended = _list_reports(analysis, study_uids)
            reports += (replace(report, purpose=codes.ADDENDED_REPORT) for report in addended)
    ended = [sign_off for sign_off in before if sign_off not in now]
    amended = ended[0] if ended and revision.is_signed else None
    if not revision.is_signed:
        causes = _list_causes(session, revision, analyses[-1], thresholds)
        has_left_study = study_uids.isdisjoint(report.study_uid for report in analyses[-1].objects)
        if has_left_study and set(revision.image_ids).issuperset(previous.image_ids):
            causes.insert(0, "the patient was identified")
        causes += ["a sign-off that covered a withdrawn image no longer applies"] * bool(ended)
    elif amended:
        causes = [f"the signer amended the conclusion of revision {amended.revision}"]
    else:
        causes = [f"{'another' if before else 'a'} clinician signed the exam"]
    return ReplacedRevision(
        revision=previous.number,
        results=deserialize_results(analyses[-1].results),
        reports=reports,
        cause=" and ".join(causes) or "the exam was analysed again on request",
        is_withdrawn=not set(revision.image_ids).issuperset(previous.image_ids),
        is_retained=previous.number in retained_numbers,
        amended=amended,
    )


def _list_reports(analysis: Analysis, study_uids: set[str]) -> list[PreviousReport]:
    return [
        PreviousReport(report.study_uid, report.series_uid, report.sop_class_uid, report.sop_instance_uid)
        for report in analysis.objects
        if report.report_type == "SR" and report.study_uid in study_uids
    ]


def _list_causes(
    session: Session, revision: Revision, analysis: Analysis, thresholds: ThresholdSet
) -> list[str]:
    """Return the differences between the inputs of `revision` and those of the previous `analysis`."""
    previous, causes = analysis.revision, []
    if added := len(set(revision.image_ids) - set(previous.image_ids)):
        causes.append(f"{format_count(added, 'more image')} arrived")
    if removed := len(set(previous.image_ids) - set(revision.image_ids)):
        causes.append(f"{removed} image{'s were' if removed > 1 else ' was'} withdrawn")
    if not added and revision.missing_objects != previous.missing_objects:
        causes.append("the list of unread objects changed")
    if analysis.bundle_id != thresholds.bundle_id:
        causes.append("another model read the exam")
    elif analysis.threshold_set_id != thresholds.id:
        causes.append("the thresholds changed")
    if any(reference.is_withdrawn for reference in visits.list_references(session, analysis.id)):
        causes.append("an earlier result that it quoted was withdrawn")
    elif not (causes or revision.is_requested) and priors.is_change_outdated(session, revision.exam_id):
        causes.append("an earlier visit alters the comparison")
    return causes
