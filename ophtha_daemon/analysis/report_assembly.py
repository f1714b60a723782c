"""The `Report` of an analysis, with its priors and sign-offs."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ophtha_daemon.analysis import priors
from ophtha_daemon.analysis.patient_history import PatientHistory, Visit
from ophtha_daemon.analysis.revision_context import RevisionContext
from ophtha_daemon.analysis.stored_images import StoredImages
from ophtha_daemon.core.results import EyeResult, deserialize_results, remove_measurements, serialize_results
from ophtha_daemon.core.sign_offs import ResultStatus, SignOff
from ophtha_daemon.models.scope.decision import merge_thresholds
from ophtha_daemon.models.scope.model_scope import get_scaling, list_site_warnings
from ophtha_daemon.models.tasks import Illustration
from ophtha_daemon.reports.content import DeviceAdjustment, ModelIdentity, Report
from ophtha_daemon.reports.sign_off_summary import is_new_finding
from ophtha_daemon.reports.study import serialize_study_attributes
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Analysis, RegisteredBundle


@dataclass(frozen=True)
class ReportDraft:
    analysis: Analysis
    """Not yet inserted."""
    bundle: RegisteredBundle
    visit: Visit
    report: Report

    @property
    def contradicted_sign_off(self) -> SignOff | None:
        """The report's sign-off, if the model has a finding that its signer did not see."""
        has_finding = any(is_new_finding(self.report, result) for result in self.report.results)
        return self.report.sign_off if has_finding else None


def assemble_report(
    home: Home,
    context: RevisionContext,
    analysis: Analysis,
    images: StoredImages,
    model_warnings: Sequence[str],
    render_illustrations: Callable[[int, EyeResult], Sequence[Illustration]],
) -> ReportDraft:
    """Remove the rejected measurements from `analysis`, set its study attributes, and build its report.

    `render_illustrations` receives the index of each result, and the result without those measurements.
    """
    revision, exam, bundle = context.revision, context.revision.exam, context.bundle
    unfiltered, rejected_uids = deserialize_results(analysis.results), context.rejected_uids
    results = [remove_measurements(result, rejected_uids) for result in unfiltered]
    if results != unfiltered:
        analysis.unfiltered_results, analysis.results = analysis.results, serialize_results(results)
    evidence = [file.header.dataset for file in images.decoders]
    analysis.study_attributes = serialize_study_attributes(evidence)
    visit = Visit(exam.id, None, bundle.id, context.thresholds.values, results)
    with home.database.begin_read() as session:
        history = PatientHistory(session, [exam.id])
        eye_priors = priors.list_priors(history, visit)
        tracking_uids = priors.list_tracking_uids(session, history, exam, results)
    model = ModelIdentity(
        name=bundle.name,
        version=bundle.version,
        sha256=bundle.sha256,
        thresholds=context.thresholds.values,
        thresholds_version=context.thresholds.version,
        is_demonstration=bundle.is_demonstration,
        model_warnings=[*model_warnings, *list_site_warnings(context.thresholds.devices)],
        backend=analysis.backend,
        software_version=analysis.software_version,
    )
    report = Report(
        task=exam.task,
        date=exam.date,
        revision=revision.number,
        created_at=datetime.datetime.now().astimezone(),
        evidence=evidence,
        results=results,
        illustrations=[render_illustrations(index, result) for index, result in enumerate(results)],
        model=model,
        failure=analysis.failure,
        replaces=context.replaces,
        priors=eye_priors,
        tracking_uids=tracking_uids,
        adjustments=[
            DeviceAdjustment(merge_thresholds(scores, {}), get_scaling(scores)) for scores in analysis.scores
        ],
        status=context.sign_offs[0].status if revision.is_signed else ResultStatus.PRELIMINARY,
        sign_off=next(iter(context.sign_offs), None),
        other_sign_offs=context.sign_offs[1:],
        unseen_eye_keys=_find_unseen_eye_keys(context, results),
        instance_uids={row.id: row.sop_instance_uid for row in context.instances},
        organisation=home.settings.site.organisation,
    )
    return ReportDraft(analysis, bundle, visit, report)


def _find_unseen_eye_keys(context: RevisionContext, results: Sequence[EyeResult]) -> set[str]:
    if not context.sign_offs:
        return set()
    covered_ids = context.sign_offs[0].image_ids
    late_uids = {row.sop_instance_uid for row in context.instances if row.id not in covered_ids}
    return {
        result.eye_key
        for result in results
        if result.finding.outcome is not context.displayed_outcomes.get(result.eye_key)
        or any(image.sop_instance_uid in late_uids for images in result.sources for image in images)
    }
