"""Conversion of a `Report` to results for the health record. docs/health-record.md lists their codes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pydicom import Dataset
from pydicom.sr.coding import Code

from ophtha_daemon.core.record_results import (
    Concept,
    Interpretation,
    Observation,
    Patient,
    RecordResult,
    Signer,
)
from ophtha_daemon.core.results import MANUFACTURER, Eye
from ophtha_daemon.dicom.header import get_text
from ophtha_daemon.dicom.issuer import read_issuer
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.models.task_registry import URGENT_TASKS
from ophtha_daemon.reports import codes, messages
from ophtha_daemon.reports.content import Report
from ophtha_daemon.reports.content_items import replace_control_characters
from ophtha_daemon.reports.study import StudyContext
from ophtha_daemon.reports.summary import EyeSummary, Measurement, Summary, summarise_report

# The SR qualifies these two by modifiers, which a single code cannot carry.
_RIM_WIDTH = Code("RIM-WIDTH", codes.SCHEME, "Narrowest neuroretinal rim width")
_DISC_DIAMETER = Code("DISC-DIAMETER", codes.SCHEME, "Optic disc diameter")
_PRIVATE_CODES = {codes.VCDR.value: "VCDR", codes.AREA_RATIO.value: "AREA-RATIO"}
_MODEL_PREFIX = "Result of the model. "


class _Subject(NamedTuple):
    label: str
    eye: Eye | None = None
    eye_key: str = ""
    """Empty for an observation on the entire exam."""


def build_record_results(report: Report) -> list[RecordResult]:
    """Return the same result for each accession number of the exam, or once if it has none."""
    summary, headers_by_accession = summarise_report(report), defaultdict(list)
    for headers in summary.evidence.studies.values():
        for header in headers:
            headers_by_accession[get_text(header, "AccessionNumber")].append(header)
    if len(headers_by_accession) > 1:
        headers_by_accession.pop("", None)
    signer = None
    if report.is_verified and (sign_off := report.sign_off):
        name = sign_off.signer_name
        signer = Signer(sign_off.account, name, messages.format_person_name(name))
    text_lines, observations = tuple(_iter_text_lines(summary)), tuple(_iter_observations(summary))
    return [
        RecordResult(
            concept=Concept(f"REPORT-{report.task.upper()}", codes.SCHEME, summary.format_title("report")),
            patient=_read_patient(headers),
            accession_number=accession_number,
            study_uids=tuple(dict.fromkeys(get_text(header, "StudyInstanceUID") for header in headers)),
            date=report.date,
            text_lines=text_lines,
            observations=observations,
            algorithm=_describe_algorithm(summary),
            signer=signer,
            is_demonstration=summary.is_demonstration,
        )
        for accession_number, headers in headers_by_accession.items()
    ]


def _read_patient(headers: Sequence[Dataset]) -> Patient:
    """Use the identity of the DICOM reports, but keep the control characters that they must replace."""
    attributes = StudyContext.from_headers(headers).attributes
    header = next(
        header
        for header in headers
        if replace_control_characters(get_text(header, "PatientName")) == attributes["PatientName"]
    )
    name = get_text(header, "PatientName")
    return Patient(
        id=get_text(header, "PatientID"),
        issuer=max(map(read_issuer, headers), key=len),  # A device may omit some of the qualifiers.
        name=name,
        display_name=messages.format_person_name(name),
        birth_date=attributes["PatientBirthDate"],
        sex=attributes["PatientSex"],
    )


def _describe_algorithm(summary: Summary) -> str:
    model = summary.report.model
    return f"{MANUFACTURER}, model {model.name} version {model.version}" if model else MANUFACTURER


def _iter_text_lines(summary: Summary) -> Iterator[str]:
    if summary.is_demonstration:
        yield messages.DEMONSTRATION
    yield from filter(None, (summary.new_finding, summary.disagreement))
    for sign_off in summary.sign_offs:
        yield f"Signed by {sign_off.attribution}. {sign_off.coverage}"
        yield from (statement.text for statement in sign_off.conclusions)
    yield from (_MODEL_PREFIX * bool(summary.sign_offs) + eye.text for eye in summary.eyes)
    yield from summary.changes
    yield from (remark.text for remark in summary.remarks)
    yield f"{_describe_algorithm(summary)}."


def _iter_observations(summary: Summary) -> Iterator[Observation]:
    if summary.report.is_verified:
        for statement in summary.sign_offs[0].conclusions:
            signed = statement.signed
            yield _build_outcome(
                summary,
                _Subject(statement.label, signed.eye, signed.eye_key),
                codes.build_signed_outcome_code(signed.outcome),
                signed.outcome,
                statement.remarks,
            )
    for eye in summary.eyes:
        # A clinician's conclusion replaces the model's outcome and scores, but not its disc measurements.
        has_outcome = not (summary.report.is_verified or eye.is_overruled)
        subject = (
            _Subject(eye.label, eye.result.eye, eye.result.eye_key) if eye.result else _Subject(eye.label)
        )
        if has_outcome and (eye.result or eye.is_failure):
            value = codes.build_outcome_code(eye.result.finding) if eye.result else codes.NOT_ANALYSED
            yield _build_outcome(summary, subject, value, eye.outcome, list(_iter_notes(eye)))
        for measurement in (*_iter_disc_measurements(eye), *(eye.measurements if has_outcome else ())):
            yield _build_number(summary, subject, measurement)
    if (asymmetry := summary.vcdr_asymmetry) is not None:
        yield _build_number(
            summary, _Subject("Both eyes"), Measurement(codes.VCDR_ASYMMETRY, asymmetry, codes.RATIO)
        )


def _iter_notes(eye: EyeSummary) -> Iterator[str]:
    yield eye.text
    yield from (f"{statement.concept.meaning}: {statement.text}" for statement in eye.statements)
    if eye.outcome is Outcome.INDETERMINATE and eye.measurements:
        yield messages.NOT_A_GRADE
    if eye.trend:
        yield eye.trend


def _iter_disc_measurements(eye: EyeSummary) -> Iterator[Measurement]:
    if (disc := eye.disc) is None:
        return
    values = (
        (codes.VCDR, disc.vcdr.value, codes.RATIO),
        (codes.VCDR_LOW, disc.vcdr.low, codes.RATIO),
        (codes.VCDR_HIGH, disc.vcdr.high, codes.RATIO),
        (codes.AREA_RATIO, disc.area_ratio, codes.RATIO),
        (codes.RIM_RATIO, disc.rim_ratio, codes.RATIO),
        (codes.RIM_CLOCK_HOUR, disc.rim_clock_hour, codes.CLOCK_HOUR),
        (_RIM_WIDTH, disc.rim_width_mm, codes.MILLIMETRES),
        (_DISC_DIAMETER, disc.disc_diameter_mm, codes.MILLIMETRES),
    )
    yield from (Measurement(concept, value, unit) for concept, value, unit in values if value is not None)


def _build_outcome(
    summary: Summary, subject: _Subject, value: Code, outcome: Outcome, notes: Sequence[str]
) -> Observation:
    task = summary.report.task
    interpretation = Interpretation.NORMAL if outcome.is_healthy else Interpretation.UNKNOWN
    if outcome.is_diseased:
        interpretation = Interpretation.CRITICAL if task in URGENT_TASKS else Interpretation.ABNORMAL
    concept = Code(task.upper(), codes.SCHEME, f"{messages.to_sentence_case(messages.DISEASES[task])} result")
    observation = _build_observation(summary, subject, concept, _convert_code(value))
    return replace(observation, interpretation=interpretation, notes=(*notes, summary.remarks[0].text))


def _build_number(summary: Summary, subject: _Subject, measurement: Measurement) -> Observation:
    concept, value, unit = measurement
    number = round(float(value) * (100 if unit is codes.PERCENT else 1), 3)
    return replace(_build_observation(summary, subject, concept, number), unit=unit.value)


def _build_observation(
    summary: Summary, subject: _Subject, code: Code, value: Concept | float
) -> Observation:
    label, eye, eye_key = subject
    suffix = f"-{eye or 'U'}" if eye_key else ""
    text = f"{'DEMONSTRATION ' * summary.is_demonstration}{label}: {code.meaning}"
    concept = Concept(_PRIVATE_CODES.get(code.value, code.value) + suffix, codes.SCHEME, text)
    sub_id = hashlib.sha256(eye_key.encode()).hexdigest()[:12] if eye_key and not eye else "1"
    standard = _convert_code(code) if code.scheme_designator != codes.SCHEME else None
    return Observation(concept, sub_id, eye, value, standard_concept=standard)


def _convert_code(code: Code) -> Concept:
    return Concept(code.value, code.scheme_designator, code.meaning)
