"""Exports each eye's latest result and review to a sheet, in which DICOM header values remain text."""

import csv
import datetime
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import IO, Any

from ophtha_daemon.analysis.patient_history import PatientHistory
from ophtha_daemon.analysis.priors import get_reported_priors
from ophtha_daemon.core.measurement_json import describe_asymmetry, describe_measurements, describe_prior
from ophtha_daemon.core.results import EyeResult, Prior, deserialize_results
from ophtha_daemon.core.sign_offs import SignOff
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.files import open_atomic, prepare_output_directory
from ophtha_daemon.models.findings import Task
from ophtha_daemon.reports.scores import has_eye_score
from ophtha_daemon.store import exports, registry, review_queries, review_rules, sign_off_queries
from ophtha_daemon.store.audit import NOT_ANALYSED
from ophtha_daemon.store.database import Session, record_event
from ophtha_daemon.store.eye_results import get_eye_key
from ophtha_daemon.store.home import Home

_MEASUREMENT_COLUMNS = (
    *("vcdr", "vcdr_low", "vcdr_high", "vcdr_asymmetry"),
    *("area_ratio", "rim_ratio", "rim_clock_hour", "disc_diameter_mm", "rim_width_mm"),
    *(
        "prior_date",
        "prior_outcome",
        "prior_vcdr",
        "vcdr_change",
        "is_changed",
        "incomparable_reason",
        "priors",
    ),
)
COLUMNS = (
    *("exam", "patient_id", "issuer", "date", "task", "eye", "devices", "on_hold"),
    *("outcome", "probability", "reasons", "revision", "model", "thresholds", "analysed_utc"),
    *("review", "reviewer", "reviewed_utc", "blind", "random_sample", "images_changed_since", "note"),
    *_MEASUREMENT_COLUMNS,
    *("reviewers_disagree", "reviews", "signed_outcome", "signed_by", "signed_utc"),
)
Cells = tuple[Any, ...]
EyeId = tuple[int, str | None]
"""An exam ID and an eye key. A failure covers all eyes, with key None."""

_WAITING_CELLS = ("waiting", *[None] * 6)
_BATCH_SIZE = 2000
_MAX_WORKBOOK_ROWS = 2**20 - 1
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
# Where Excel's delimiter is the semicolon, one inside a quoted cell starts a new cell.
_BEFORE_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_RETYPED = re.compile(rf"'.*|true|false|(?=.*\d)[\d\W]*(?:(?:e|[ap]m|{_MONTH})[\d\W]*)?", re.IGNORECASE)
_LOSSLESS_NUMBER = re.compile(r"0|[1-9][0-9]{0,10}")


def export_results(
    home: Home, path: Path, task: Task | None, since: datetime.date | None, until: datetime.date | None
) -> tuple[int, int]:
    """Write `path` atomically with mode 0600, after auditing. Return the counts of all and disputed eyes."""
    writers = {".csv": _write_csv, ".xlsx": _write_workbook}
    if path.suffix.lower() not in writers:
        raise OphthaError(f"{path} must end in .csv or .xlsx.")
    prepare_output_directory(path.parent)
    with open_atomic(path) as file:
        with home.database.begin_read() as session:
            batches = batched(exports.list_exams(session, task, since, until), _BATCH_SIZE, strict=False)
            rows = [row for batch in batches for row in _iter_rows(session, batch)]
        writers[path.suffix.lower()](file, rows)
        details = {"what": "results", "eyes": len(rows), "folder": str(path.absolute())}
        with home.database.begin_write() as session:
            record_event(session, "export", details)
    dispute_index = COLUMNS.index("reviewers_disagree")
    return len(rows), sum(row[dispute_index] for row in rows)


def _iter_rows(session: Session, exam_rows: Iterable[Any]) -> Iterator[Cells]:
    """Yield the `COLUMNS` of each eye of `exam_rows`, which are rows of `exports.list_exams`."""
    exams = {row.id: row for row in exam_rows}
    instances = review_queries.group_instances_by_eye(session, exams)
    held_ids = review_queries.list_held_exam_ids(session)
    results, measurements = _load_results(session, list(exams))
    reviews = review_queries.group_reviews(session, exams)
    sign_offs = sign_off_queries.group_current_sign_offs(session, exams)
    for exam_id in sorted(instances):
        ids_by_eye = {key: [row.id for row in rows] for key, rows in instances[exam_id].items()}
        eye_reviews = review_rules.group_valid_reviews(reviews[exam_id], ids_by_eye)
        for eye_key in sorted(ids_by_eye, key=lambda key: key != "R"):
            result = results.get((exam_id, eye_key)) or results.get((exam_id, None)) or _WAITING_CELLS
            eye = eye_key if eye_key in ("R", "L") else "not stated"
            devices = ", ".join(sorted({row.device for row in instances[exam_id][eye_key] if row.device}))
            yield (
                *(*exams[exam_id], eye, devices, exam_id in held_ids, *result),
                *_build_label_cells(eye_reviews[eye_key]),
                *map(measurements.get((exam_id, eye_key), {}).get, _MEASUREMENT_COLUMNS),
                *_build_review_cells(eye_reviews[eye_key]),
                *_build_sign_off_cells(sign_offs.get(exam_id, ()), eye_key),
            )


def _build_label_cells(eye: review_rules.EyeReviews) -> Cells:
    """Return the columns from `review` to `note`, which are empty if the deciding reviews conflict."""
    if not (review := review_rules.select_label_review(eye.reference_reviews)):
        return (None,) * 7
    flags = review.is_blind, review.is_sampled, not eye.is_covered_by(review)
    return review.outcome, review.author, _to_naive_seconds(review.created_at), *flags, review.note


def _build_review_cells(eye: review_rules.EyeReviews) -> Cells:
    described = [
        {"reviewer": row.author, "purpose": row.purpose, "outcome": row.outcome, "images": len(row.image_ids)}
        for row in eye.reviews
    ]
    return eye.is_disputed, json.dumps(described, ensure_ascii=False) if described else None


def _build_sign_off_cells(sign_offs: Iterable[SignOff], eye_key: str) -> Cells:
    """`sign_offs` are the exam's current ones, newest first."""
    for sign_off in sign_offs:
        if eye := sign_off.find_eye(eye_key):
            return eye.outcome, sign_off.account, _to_naive_seconds(sign_off.signed_at)
    return (None,) * 3


def _load_results(
    session: Session, exam_ids: list[int]
) -> tuple[dict[EyeId, Cells], dict[EyeId, dict[str, Any]]]:
    """Return the latest reports' result cells, and their measurement cells by column name."""
    probabilities, reports = exports.load_latest_reports(session, exam_ids)
    models = {bundle.id: str(bundle) for bundle in registry.list_bundles(session)}
    history = PatientHistory(session, exam_ids)
    cells: dict[EyeId, Cells] = {}
    measurements: dict[EyeId, dict[str, Any]] = {}
    for exam_id, revision, thresholds, bundle_id, timestamp, failure, values in reports:
        provenance = revision, models.get(bundle_id), thresholds, _to_naive_seconds(timestamp)
        if failure:
            cells[exam_id, None] = NOT_ANALYSED, None, failure, *provenance
        results, priors = deserialize_results(values), get_reported_priors(history, exam_id)
        for result in results:
            eye, finding = (
                (exam_id, get_eye_key(result.eye, result.series_uid, result.contradicted_eye)),
                result.finding,
            )
            if eye in probabilities:  # Absent if images were withdrawn after the report.
                value = probabilities[eye] if has_eye_score(finding.outcome) else None
                probability = None if value is None else round(value, 4)
                cells[eye] = finding.outcome.value, probability, ". ".join(finding.reasons), *provenance
                measurements[eye] = _build_measurement_cells(result, results) | _build_prior_cells(
                    priors.get(result.eye, ())
                )
    return cells, measurements


def _build_measurement_cells(result: EyeResult, exam_results: Sequence[EyeResult]) -> dict[str, Any]:
    if not (measurements := describe_measurements(result.finding)):
        return {}
    return {name: item["value"] for name, item in measurements.items()} | {
        "vcdr_low": measurements["vcdr"]["low"],
        "vcdr_high": measurements["vcdr"]["high"],
        "vcdr_asymmetry": describe_asymmetry(exam_results) if result.eye else None,
    }


def _build_prior_cells(priors: Sequence[Prior]) -> dict[str, Any]:
    """The newest prior has its own columns, and `priors` has all of them as JSON."""
    if not (described := list(map(describe_prior, priors))):
        return {}
    newest = described[0]
    return {name: newest[name] for name in ("vcdr_change", "is_changed", "incomparable_reason")} | {
        "prior_date": newest["date"],
        "prior_outcome": newest["outcome"],
        "prior_vcdr": newest["measurements"].get("vcdr", {}).get("value"),
        "priors": json.dumps(described, default=str),
    }


def _to_naive_seconds(timestamp: datetime.datetime) -> datetime.datetime:
    return timestamp.replace(tzinfo=None, microsecond=0)


def _write_csv(file: IO[bytes], rows: Iterable[Sequence[Any]]) -> None:
    # Excel detects UTF-8 only by the byte-order mark.
    text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    writer.writerows([as_csv_text(cell) if type(cell) is str else cell for cell in row] for row in rows)
    text.detach()


@lru_cache
def as_csv_text(text: str) -> str:
    """Insert an apostrophe before text that a spreadsheet would evaluate, or convert to a number or date."""
    text = _CONTROL.sub(" ", text)
    guarded = _BEFORE_FORMULA.sub(r"\1'", text)
    is_retyped = _RETYPED.fullmatch(text) and not _LOSSLESS_NUMBER.fullmatch(text)
    return f"'{guarded}" if is_retyped and not _BEFORE_FORMULA.match(text) else guarded


def _write_workbook(file: IO[bytes], rows: Sequence[Sequence[Any]]) -> None:
    """Write `rows` as xlsx. Its cells are typed, so text needs no apostrophe."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    if len(rows) > _MAX_WORKBOOK_ROWS:
        raise OphthaError(f"{len(rows)} rows exceed the row limit of xlsx. Use --since, or a .csv file.")
    book = Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"

    def build_text_cell(text: str) -> Any:
        cell = WriteOnlyCell(sheet, _CONTROL.sub(" ", text))
        cell.data_type = "s"
        return cell

    for row in (COLUMNS, *rows):
        sheet.append([build_text_cell(str(cell)) if isinstance(cell, str) else cell for cell in row])
    book.save(file)
