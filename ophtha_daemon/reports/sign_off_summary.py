"""The text of sign-offs, and how each relates to the model's results. All renderers share it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ophtha_daemon.core.results import EyeResult, ImageReference
from ophtha_daemon.core.sign_offs import SignedEye, SignOff
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.models.task_registry import URGENT_TASKS
from ophtha_daemon.reports import messages
from ophtha_daemon.reports.content import Report
from ophtha_daemon.reports.referenced_images import ReportEvidence

_MEASUREMENT_REJECTED = "The signer rejected the disc outline and its measurements, so they are omitted."


@dataclass(frozen=True)
class Conclusion:
    """A clinician's statement on one eye."""

    signed: SignedEye
    label: str
    images: Sequence[ImageReference]

    @property
    def headline(self) -> str:
        return messages.SIGNED_HEADLINES[self.signed.outcome]

    @property
    def remarks(self) -> list[str]:
        note = self.signed.note.strip()
        return [_MEASUREMENT_REJECTED] * self.signed.is_measurement_rejected + [f"Note: {note}"] * bool(note)

    @property
    def text(self) -> str:
        return " ".join((f"{self.label}: {self.headline}.", *self.remarks))


@dataclass(frozen=True)
class SignOffSummary:
    sign_off: SignOff
    attribution: str
    """The signer and the time, as a phrase."""
    coverage: str
    conclusions: Sequence[Conclusion]


def summarise_sign_offs(report: Report, evidence: ReportEvidence) -> list[SignOffSummary]:
    """Return the report's sign-offs, newest first."""
    sign_offs = [report.sign_off, *report.other_sign_offs] if report.sign_off else []
    return [_summarise_sign_off(report, sign_off, evidence) for sign_off in sign_offs]


def _summarise_sign_off(report: Report, sign_off: SignOff, evidence: ReportEvidence) -> SignOffSummary:
    signed_at, name = sign_off.signed_at.astimezone(), messages.format_person_name(sign_off.signer_name)
    attribution = f"{name} on {messages.format_date(signed_at)}, {signed_at:%H:%M %Z}"
    count, total = len(sign_off.image_ids), len(report.evidence)
    images = f"{count} of the exam's {messages.format_count(total, 'image')}"
    coverage = f"Signed in revision {sign_off.revision}, on {images}"
    coverage += "; the signer has not seen the rest." if count < total else "."
    conclusions = []
    for eye in sign_off.eyes:
        uids = filter(None, map(report.instance_uids.get, eye.image_ids))
        references, label = list(map(ImageReference, uids)), messages.get_eye_name(eye.eye)
        if references and not eye.eye:
            label += f" ({evidence.format_series(references[0])})"
        conclusions.append(Conclusion(eye, label, references))
    return SignOffSummary(sign_off, attribution, coverage, conclusions)


def iter_amendments(previous: SignOff, current: SignOffSummary) -> Iterator[str]:
    """Yield a sentence for each eye whose conclusion differs from that in `previous`."""
    for conclusion in current.conclusions:
        if (old := previous.find_eye(conclusion.signed.eye_key)) and old.outcome != conclusion.signed.outcome:
            was = messages.SIGNED_HEADLINES[old.outcome]
            yield f'{conclusion.label}: was "{was}", is now "{conclusion.headline}".'


def find_signed_eye(report: Report, result: EyeResult) -> SignedEye | None:
    return report.sign_off.find_eye(result.eye_key) if report.sign_off else None


def is_overruled(report: Report, result: EyeResult) -> bool:
    """Return whether the signer saw `result`, and no signer agrees with it. Adding a stage is agreeing."""
    if not (signed := find_signed_eye(report, result)) or result.eye_key in report.unseen_eye_keys:
        return False
    outcome, others = (
        result.finding.outcome,
        (item.find_eye(result.eye_key) for item in report.other_sign_offs),
    )
    return not any(
        eye.outcome is outcome or (outcome is Outcome.GLAUCOMA and eye.outcome.is_diseased)
        for eye in filter(None, (signed, *others))
    )


def is_new_finding(report: Report, result: EyeResult) -> bool:
    """Return whether `result`, which the signer did not see, suggests more disease than was signed."""
    finding, signed = result.finding, find_signed_eye(report, result)
    is_suspicious = finding.outcome.is_diseased or (report.task in URGENT_TASKS and bool(finding.flagged))
    if not (is_suspicious and result.eye_key in report.unseen_eye_keys):
        return False
    if signed and signed.outcome.is_diseased:
        return (signed.outcome, finding.outcome) == (Outcome.EARLY, Outcome.ADVANCED)
    return True
