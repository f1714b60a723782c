"""Report content in reading order. The SR and the PDF only format it, so they cannot disagree."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from pydicom.sr.coding import Code

from ophtha_daemon import __version__
from ophtha_daemon.core.measurements import compute_vcdr_asymmetry
from ophtha_daemon.core.results import MANUFACTURER, EyeResult, ImageReference, Prior
from ophtha_daemon.core.sign_offs import SignedEye
from ophtha_daemon.models.findings import (
    DiscMeasurements,
    Flag,
    GlaucomaDetails,
    KeratitisDetails,
    Modality,
    Opinion,
    Outcome,
    Outline,
    Task,
)
from ophtha_daemon.models.scope.devices import Scaling
from ophtha_daemon.models.tasks import Illustration
from ophtha_daemon.reports import codes, messages
from ophtha_daemon.reports.content import DeviceAdjustment, ReplacedRevision, Report
from ophtha_daemon.reports.measurement_messages import format_trend
from ophtha_daemon.reports.referenced_images import ReportEvidence
from ophtha_daemon.reports.scores import filter_details, get_flag_score
from ophtha_daemon.reports.sign_off_summary import (
    SignOffSummary,
    find_signed_eye,
    is_new_finding,
    is_overruled,
    iter_amendments,
    summarise_sign_offs,
)

# The order within a report. Unlike `WorklistPriority`, it ranks the stages, all above indeterminate.
_OUTCOMES_BY_URGENCY = (
    *(Outcome.POSITIVE, Outcome.ADVANCED, Outcome.GLAUCOMA, Outcome.EARLY),
    *(Outcome.INDETERMINATE, Outcome.UNGRADABLE),
    *(Outcome.NONE, Outcome.NEGATIVE),
)
_SIGNED_TITLES = {"report": "signed report", "PDF report": "signed PDF"}
_MAX_LISTED_IMAGES = 3
_MAX_LISTED_REASONS = 8


def get_outcome_rank(outcome: Outcome) -> int:
    """Return 0 for the most urgent outcome."""
    return _OUTCOMES_BY_URGENCY.index(outcome)


class Severity(StrEnum):
    SUSPECTED = "suspected"
    UNKNOWN = "unknown"
    NOT_IMAGED = "not-imaged"
    NOT_SEEN = "not-seen"
    OVERRULED = "overruled"

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> Severity:
        if not outcome.is_definite:
            return cls.UNKNOWN
        return cls.NOT_SEEN if outcome.is_healthy else cls.SUSPECTED

    @property
    def symbol(self) -> str:
        """Indicates the severity without colour."""
        return {Severity.SUSPECTED: "!", Severity.NOT_SEEN: "", Severity.OVERRULED: ""}.get(self, "?")


class Statement(NamedTuple):
    concept: Code
    text: str


class Measurement(NamedTuple):
    concept: Code
    value: float
    """A fraction in [0, 1] if `unit` is percent."""
    unit: Code

    @property
    def text(self) -> str:
        value = messages.format_percent(self.value) if self.unit is codes.PERCENT else f"{self.value:.0f}"
        return value + ("\xa0frames" if self.unit is codes.FRAMES else "")


class Source(NamedTuple):
    """A model branch, or the fusion of the branches."""

    key: str
    name: str
    opinion: Opinion | None


class FlaggedImage(NamedTuple):
    image_index: int
    location: str
    score: float | None
    references: Sequence[ImageReference]
    regions: Sequence[Outline]


class Figure(NamedTuple):
    illustration: Illustration
    location: str
    width_mm: float | None
    """The physical width of the illustration; None if the scale is unknown."""


@dataclass(frozen=True)
class EyeSummary:
    """The report content for one eye. `result` is None if the eye or the exam was not assessed."""

    label: str
    headline: str
    limits: str
    reasons: Sequence[str] = ()
    result: EyeResult | None = None
    sources: Sequence[Source] = ()
    measurements: Sequence[Measurement] = ()
    statements: Sequence[Statement] = ()
    flagged: Sequence[FlaggedImage] = ()
    figures: Sequence[Figure] = ()
    priors: Sequence[Prior] = ()
    trend: str | None = None
    tracking_uid: str | None = None
    is_failure: bool = False
    """True if this entry represents an entire exam that was not analysed."""
    signed: SignedEye | None = None
    is_overruled: bool = False
    is_new_finding: bool = False

    @property
    def text(self) -> str:
        return " ".join((f"{self.label}: {self.headline}; {self.limits}.", *self.reason_lines))

    @property
    def reason_lines(self) -> list[str]:
        return [messages.format_sentence(f"reason: {'; '.join(self.reasons)}")] if self.reasons else []

    @property
    def disc(self) -> DiscMeasurements | None:
        return next(iter(self.result.finding.measurements), None) if self.result else None

    @property
    def outcome(self) -> Outcome:
        return self.result.finding.outcome if self.result else Outcome.UNGRADABLE

    @property
    def severity(self) -> Severity:
        if self.is_overruled:
            return Severity.OVERRULED
        return Severity.from_outcome(self.outcome) if self.result or self.is_failure else Severity.NOT_IMAGED

    @property
    def rank(self) -> int:
        return get_outcome_rank(self.outcome)

    @property
    def key_images(self) -> Sequence[FlaggedImage]:
        """The flagged images that DICOM objects reference: none if a clinician saw no disease in them."""
        is_cleared = self.is_overruled and self.signed and self.signed.outcome.is_healthy
        return () if is_cleared else self.flagged


class Algorithm(NamedTuple):
    name: str
    version: str
    parameters: Sequence[str]


@dataclass(frozen=True)
class Summary:
    report: Report
    evidence: ReportEvidence
    changes: Sequence[str]
    """The cause of the revision, then the change for each eye."""
    eyes: Sequence[EyeSummary]
    """The right eye, the left eye, then series without laterality by descending urgency."""
    remarks: Sequence[Statement]
    algorithm: Algorithm
    sign_offs: Sequence[SignOffSummary] = ()
    """Newest first."""

    @property
    def new_finding(self) -> str | None:
        """The warning for results that suggest disease beyond the signed conclusion."""
        findings = [f"{eye.label}: {eye.headline}." for eye in self.eyes if eye.is_new_finding]
        heading = "NEW FINDING of the model, which the signer has not seen. Review the images now."
        return " ".join((heading, *findings)) if findings else None

    @property
    def disagreement(self) -> str | None:
        outcomes = {(eye.eye_key, eye.outcome) for item in self.sign_offs for eye in item.sign_off.eyes}
        return messages.DISAGREEMENT if len(outcomes) > len(dict(outcomes)) else None

    @property
    def is_demonstration(self) -> bool:
        return bool(self.report.model and self.report.model.is_demonstration)

    @property
    def vcdr_asymmetry(self) -> float | None:
        return compute_vcdr_asymmetry(self.report.results)

    def format_title(self, document_type: str) -> str:
        """Truncate to 64 characters, the limit of SeriesDescription."""
        mark = "DEMONSTRATION " if self.is_demonstration else ""
        if self.report.is_verified:
            document_type = _SIGNED_TITLES.get(document_type, document_type)
        elif self.new_finding:
            document_type = "NEW FINDING"
        elif not self.report.results:
            document_type = "NOT ANALYSED"
        revision = f", revision {self.report.revision}" if self.report.revision > 1 else ""
        return f"{mark}{MANUFACTURER} {messages.DISEASES[self.report.task]} {document_type}{revision}"[:64]


def summarise_report(report: Report) -> Summary:
    evidence, model = ReportEvidence(report.evidence), report.model
    warnings = model.model_warnings if model else ()
    remarks = [Statement(codes.INTENDED_USE, _format_intended_use(report))]
    remarks += [Statement(codes.MODEL_WARNING, messages.format_sentence(text)) for text in warnings]
    if evidence.invalid_count:
        images = messages.format_count(evidence.invalid_count, "image")
        remarks.append(Statement(codes.COMMENT, f"{images} of this exam cannot be cited: a UID is missing."))
    sign_offs = summarise_sign_offs(report, evidence)
    changes = list(_iter_changes(report, report.replaces, evidence, sign_offs)) if report.replaces else []
    eyes = summarise_eyes(report, evidence)
    return Summary(report, evidence, changes, eyes, remarks, _describe_algorithm(report, evidence), sign_offs)


def _format_intended_use(report: Report) -> str:
    if report.is_verified:
        return f"{messages.VERIFIED} {messages.SIGNED_USE}"
    return (
        f"{messages.UNVERIFIED_REVISION if report.sign_off else messages.UNVERIFIED} {messages.INTENDED_USE}"
    )


def summarise_eyes(report: Report, evidence: ReportEvidence) -> list[EyeSummary]:
    if not report.results:
        text, reasons = messages.format_not_analysed(report.task), [report.failure] if report.failure else []
        summary = EyeSummary("Whole exam", *text, reasons, is_failure=True)
        return [_mark_overruled(summary) if report.is_verified else summary]
    illustrations, priors = dict(enumerate(report.illustrations)), dict(enumerate(report.priors))
    tracking_uids = dict(enumerate(report.tracking_uids))
    by_eye = defaultdict(list)
    for index, result in enumerate(report.results):
        summary = _summarise_eye(report.task, result, illustrations.get(index, ()), evidence)
        visits = priors.get(index, ())
        trend = format_trend(report.task, visits)
        summary = replace(
            summary,
            priors=visits,
            trend=trend,
            tracking_uid=tracking_uids.get(index),
            signed=find_signed_eye(report, result),
            is_new_finding=is_new_finding(report, result),
        )
        by_eye[result.eye].append(_mark_overruled(summary) if is_overruled(report, result) else summary)
    for eye in ("R", "L"):
        by_eye.setdefault(
            eye, [EyeSummary(messages.get_eye_name(eye), *messages.format_not_imaged(report.task))]
        )
    return by_eye["R"] + by_eye["L"] + sorted(by_eye[None], key=lambda summary: summary.rank)


def _mark_overruled(summary: EyeSummary) -> EyeSummary:
    """Replace the limits too, since they tell the reader to act on the model's result."""
    return replace(summary, limits=messages.OVERRULED, is_overruled=True)


def _summarise_eye(
    task: Task, result: EyeResult, illustrations: Sequence[Illustration], evidence: ReportEvidence
) -> EyeSummary:
    def format_location(*indices: int) -> str:
        return evidence.format_location([image for index in indices for image in result.sources[index]])

    def build_flagged(flag: Flag) -> FlaggedImage:
        index, score = flag.image_index, get_flag_score(finding, flag)
        return FlaggedImage(index, format_location(index), score, result.sources[index], flag.regions)

    def build_figure(item: Illustration) -> Figure:
        modality = Modality.IVCM if task is Task.FK else Modality.FUNDUS
        spacing = evidence.read_spacing(result.sources[item.image_index][0], modality)
        width = (
            item.pixels.shape[1] * item.source_scale * spacing[0] if spacing and item.source_scale else None
        )
        return Figure(item, format_location(item.image_index), width)

    finding, details = result.finding, filter_details(result.finding)
    return EyeSummary(
        _format_label(result, evidence),
        *messages.format_result_parts(task, finding),
        reasons=finding.reasons,
        result=result,
        sources=list(_iter_sources(details)) if isinstance(details, GlaucomaDetails) else (),
        measurements=list(_iter_measurements(details)) if details else (),
        statements=list(_iter_statements(result, messages.IMAGE_NOUNS[task], format_location)),
        flagged=list(map(build_flagged, finding.flagged)),
        figures=list(map(build_figure, illustrations)),
    )


def _format_label(result: EyeResult, evidence: ReportEvidence) -> str:
    name = messages.get_eye_name(result.eye)
    if result.eye or not result.sources:
        return name
    return f"{name} ({evidence.format_series(result.sources[0][0])})"


def _iter_sources(details: GlaucomaDetails) -> Iterator[Source]:
    yield Source("fused", "Combined", details.fused)
    for key, opinion in details.branches.items():
        yield Source(key, messages.to_sentence_case(messages.BRANCHES.get(key, key)), opinion)


def _iter_measurements(details: GlaucomaDetails | KeratitisDetails) -> Iterator[Measurement]:
    if isinstance(details, GlaucomaDetails):
        yield Measurement(codes.CONFLICT, details.conflict, codes.PERCENT)
        return
    if details.exam_score is not None:
        yield Measurement(codes.EXAM_SCORE, details.exam_score, codes.PERCENT)
    yield Measurement(codes.POSITIVE_WINDOWS, details.positive_windows, codes.WINDOWS)
    yield Measurement(codes.REQUIRED_WINDOWS, details.required_windows, codes.WINDOWS)
    yield Measurement(codes.WINDOW_LENGTH, details.window_length, codes.FRAMES)


def _iter_statements(result: EyeResult, noun: str, locate: Callable[..., str]) -> Iterator[Statement]:
    finding = result.finding
    if isinstance(details := filter_details(finding), GlaucomaDetails) and details.grade_range:
        yield Statement(codes.GRADE_RANGE, messages.format_grade_range(details))
    for note in finding.notes:
        yield Statement(codes.COMMENT, messages.format_sentence(note))
    if finding.used:
        ratio = f"{len(finding.used)} of {messages.format_count(len(result.sources), noun)}"
        locations = f" ({locate(*finding.used)})" if len(finding.used) <= _MAX_LISTED_IMAGES else ""
        yield Statement(codes.IMAGES_USED, ratio + locations)
    by_reason = defaultdict(list)
    for index, reason in sorted(finding.rejected.items()):
        by_reason[reason].append(index)
    by_count = sorted(by_reason.items(), key=lambda entry: -len(entry[1]))
    for reason, indices in by_count[:_MAX_LISTED_REASONS]:
        images = messages.format_count(len(indices), noun)
        yield Statement(codes.EXCLUDED, f"{images} ({locate(*indices)}): {reason}")
    if remaining := sum(len(indices) for _, indices in by_count[_MAX_LISTED_REASONS:]):
        images = messages.format_count(remaining, f"more {noun}")
        yield Statement(codes.EXCLUDED, f"{images}, for other reasons")


def _iter_changes(
    report: Report, replaced: ReplacedRevision, evidence: ReportEvidence, sign_offs: Sequence[SignOffSummary]
) -> Iterator[str]:
    relation = "adds to the signed revision" if replaced.is_retained else "replaces revision"
    yield messages.format_sentence(
        f"revision {report.revision} {relation} {replaced.revision}: {replaced.cause}"
    )
    if report.is_verified:
        yield from iter_amendments(replaced.amended, sign_offs[0]) if replaced.amended else ()
    elif replaced.is_withdrawn:
        yield f"Disregard the {"model's " * bool(sign_offs)}earlier results."
    else:
        lines = describe_changes(report.task, replaced.results, report.results, evidence)
        yield from (f"Model, {line[0].lower()}{line[1:]}" if sign_offs else line for line in lines)


def describe_changes(
    task: Task, previous: Sequence[EyeResult], later: Sequence[EyeResult], evidence: ReportEvidence
) -> list[str]:
    before, now = (
        {(item.eye, item.series_uid, item.contradicted_eye): item for item in results}
        for results in (previous, later)
    )
    lines = []
    for key, result in (before | now).items():
        old, new = (item[key].finding if key in item else None for item in (before, now))
        is_unchanged = bool(old and new and old.outcome is new.outcome)
        order = {"R": 0, "L": 1, None: 2 + is_unchanged}[result.eye]
        lines.append((order, f"{_format_label(result, evidence)}: {messages.format_change(task, old, new)}."))
    return [line for _, line in sorted(lines, key=lambda entry: entry[0])]


def _describe_algorithm(report: Report, evidence: ReportEvidence) -> Algorithm:
    if (model := report.model) is None:
        return Algorithm(MANUFACTURER, __version__, ["No model was run"])
    adjustments, common = report.adjustments, DeviceAdjustment()
    if adjustments and all(item == adjustments[0] for item in adjustments):
        common = adjustments[0]
    thresholds = _format_thresholds({**model.thresholds, **common.thresholds}, common.scaling)
    parameters = [
        f"Model SHA-256: {model.sha256}",
        f"Computed in: {model.backend}",
        f"Thresholds, version {model.thresholds_version}: {thresholds or 'none'}",
        *(
            f"{_format_label(result, evidence)}, instead: {_format_thresholds(item.thresholds, item.scaling)}"
            for result, item in zip(report.results, adjustments, strict=False)
            if item != common
        ),
        f"Software: {MANUFACTURER} {model.software_version}",
    ]
    return Algorithm(model.name, str(model.version), parameters)


def _format_thresholds(thresholds: Mapping[str, float], scaling: Scaling) -> str:
    values = [f"{name}={value:g}" for name, value in sorted(thresholds.items())]
    return ", ".join(values + [f"device calibration {scaling}"] * (scaling != Scaling()))
