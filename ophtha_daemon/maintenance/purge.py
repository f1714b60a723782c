"""Deleting one patient's data from a home."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from shlex import quote

from markupsafe import escape

from ophtha_daemon.analysis.priors import reopen_after_hold
from ophtha_daemon.datasets.dataset import DICOM_SOURCE, REVIEWS
from ophtha_daemon.datasets.name_parsing import format_dicom_id, normalise_text, strip_issuer
from ophtha_daemon.datasets.pseudonyms import Pseudonymiser
from ophtha_daemon.dicom.issuer import strip_qualifiers
from ophtha_daemon.intake.identity import build_study_key, is_placeholder
from ophtha_daemon.maintenance.retention import find_partial_files
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.files import open_atomic
from ophtha_daemon.store import purge
from ophtha_daemon.store.database import Session, acquire_lock, record_event
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import InstanceState
from ophtha_daemon.store.temporary import remove_abandoned_directories
from ophtha_daemon.store.watched_files import purge_unidentified_files

_INTERNAL_SOURCES = (DICOM_SOURCE, REVIEWS)


@dataclass(frozen=True)
class Patient:
    patient_id: str
    issuer: str | None = None
    study_uid: str | None = None
    """Identifies the patient if `patient_id` is a placeholder."""
    sources: tuple[str, ...] = ()
    """Training sheets and directories in which `patient_id` is known to mean this patient."""
    pseudonym: str = ""

    def build_filter(self) -> purge.PatientFilter:
        study_key = None if self.study_uid is None else build_study_key(self.study_uid)
        return purge.PatientFilter(self.patient_id, self.issuer, self.study_uid, study_key)

    @property
    def training_name(self) -> str:
        """The patient's identifier in training data from DICOM headers or reviews."""
        return self.study_uid or format_dicom_id(self.patient_id, self.issuer or "")

    @property
    def names(self) -> set[str]:
        """Every identifier that training data can have for the patient."""
        return {self.training_name, self.pseudonym, self.study_uid or normalise_text(self.patient_id)}

    def matches_record(self, source: str, name: str) -> bool:
        if source in _INTERNAL_SOURCES:
            return name == self.training_name
        return name == self.pseudonym or (source in self.sources and self.has_same_id(source, name))

    def has_same_id(self, source: str, name: str) -> bool:
        return not (source in _INTERNAL_SOURCES or self.study_uid) and name == normalise_text(self.patient_id)


@dataclass
class PurgeResult:
    counts: Counter[str] = field(default_factory=Counter)
    external_copies: list[str] = field(default_factory=list)
    ambiguous_sources: set[str] = field(default_factory=set)
    """Training data sources that use the ID, and that nothing links to this patient."""


def purge_patient(home: Home, patient: Patient, *, dry_run: bool) -> PurgeResult:
    """With `dry_run`, no file is changed and the transaction is rolled back."""
    result = PurgeResult()
    copies = result.external_copies
    with home.database.begin_read() as session:
        patient = _resolve_patient(session, home, patient, result)
    for path in _list_held_out_files(home):
        _remove_held_out_scores(path, patient, result, dry_run)
    temporary_count, remaining_directories = _remove_temporary_data(home, dry_run)
    with home.database.begin_write() as session:
        acquire_lock(session, "intake")
        files, hold_ids = purge.delete_patient_rows(session, patient.build_filter(), result.counts)
        for uid in () if patient.study_uid else purge_unidentified_files(session, patient.patient_id):
            files += purge.delete_patient_rows(
                session, Patient("", study_uid=uid).build_filter(), result.counts
            )[0]
        _delete_holds(session, hold_ids, result)
        _delete_training_records(session, patient, result)
        unchecked = [
            f"training records with this ID, perhaps another person's; if not, add --source {quote(source)}"
            for source in sorted(result.ambiguous_sources)
        ] + remaining_directories
        if not result.counts.total():
            if not temporary_count:
                message = "Nothing is stored under that ID. `ophtha exams list` shows the stored IDs."
                raise OphthaError("\nThere are ".join([message, *unchecked]))
            copies.append("records under another spelling of the ID; this one matches none")
        if temporary_count:
            result.counts["temporary files and directories"] = temporary_count
        copies += unchecked + _list_external_copies(session)
        if dry_run:
            session.rollback()
            return result
        record_event(session, "purge", {"erased": dict(result.counts)})
    home.spool.delete_files(files)
    for path in sorted((home.directory / "validation").glob("*.html")):
        if _remove_report_rows(path, patient):
            copies.append(f"{path} has the ID in its text, perhaps by chance; read it")
    # Preprocessed images are keyed by a pixel digest, so one patient's cannot be identified.
    for path in (home.directory / "cache").glob("*/*.npy"):
        path.unlink(missing_ok=True)
    with home.open_maintenance_database() as maintenance_database:
        # SQLite blocks the listener while it waits for a reader, so it keeps the short timeout.
        database = home.database if home.database.is_sqlite else maintenance_database
        if not database.purge_deleted_rows():
            copies.append("the database's write-ahead log and free space, until they are reused")
    return result


def _remove_temporary_data(home: Home, dry_run: bool) -> tuple[int, list[str]]:
    """Delete the temporary data of killed commands. Return its count, and a line for each path left."""
    cleanup = remove_abandoned_directories(home.directory, dry_run=dry_run)
    partial_files = find_partial_files(home, 0)
    if not dry_run:
        for path in partial_files:
            path.unlink(missing_ok=True)
    return len(cleanup.removed) + len(partial_files), [
        *(f"temporary files in {path}, until the command that uses them ends" for path in cleanup.in_use),
        *(f"temporary files in {path}, which could not be removed" for path in cleanup.failed),
    ]


def _resolve_patient(session: Session, home: Home, patient: Patient, result: PurgeResult) -> Patient:
    """Return `patient` with its issuer and pseudonym. Raise `OphthaError` if the ID is ambiguous."""
    is_shared = is_placeholder(patient.patient_id, home.settings.grouping.placeholder_patient_ids)
    if is_shared and patient.study_uid is None:
        raise OphthaError("That ID is a placeholder. Add --study with a UID from `ophtha exams show`.")
    if patient.study_uid is not None and not is_shared:
        raise OphthaError("--study is only for a placeholder ID, such as UNKNOWN. Omit it for this ID.")
    issuers = purge.list_issuers(session, replace(patient, issuer=None).build_filter())
    if not is_shared:
        names = {*purge.list_training_names(session, _INTERNAL_SOURCES), *_iter_held_out_names(home)}
        patient_id = normalise_text(patient.patient_id)
        training_issuers = {name.partition("^")[2] for name in names if strip_issuer(name) == patient_id}
        issuers |= training_issuers - set(map(normalise_text, issuers))
    if patient.issuer is not None:  # --issuer may omit the qualifiers.
        name = strip_qualifiers(patient.issuer)
        related = {issuer for issuer in issuers if strip_qualifiers(issuer) in (name, normalise_text(name))}
        qualified = {issuer for issuer in related if issuer != strip_qualifiers(issuer)}
        is_exact = patient.issuer != name or related != qualified
        issuers = {patient.issuer} if is_exact else qualified
        result.external_copies += [
            f"records with this ID under a related issuer: --issuer {json.dumps(issuer, ensure_ascii=False)}"
            for issuer in sorted(related)
            if normalise_text(issuer) not in map(normalise_text, issuers)
        ]
    if len(issuers) > 1 and not is_shared:
        options = (f"--issuer {json.dumps(issuer, ensure_ascii=False)}" for issuer in sorted(issuers))
        raise OphthaError(f"Several issuers use that ID. Add {' or '.join(options)}.")
    patient = replace(patient, issuer=issuers.pop()) if len(issuers) == 1 else patient
    return replace(patient, pseudonym=Pseudonymiser(session).encode_patient(patient.training_name))


def _list_held_out_files(home: Home) -> list[Path]:
    return sorted((home.directory / "held-out").glob("*.json"))


def _iter_held_out_names(home: Home) -> Iterator[str]:
    for path in _list_held_out_files(home):
        aliases = json.loads(path.read_bytes())["aliases"]
        yield from (name for (source, name), _ in aliases if source in _INTERNAL_SOURCES)


def _delete_holds(session: Session, hold_ids: Collection[int], result: PurgeResult) -> None:
    """Delete the holds with no instances left. One with held instances under another ID stays open."""
    copies = result.external_copies
    for hold_id in sorted(hold_ids):
        if InstanceState.HELD in (states := purge.list_hold_states(session, hold_id)):
            copies.append(f"hold {hold_id}, whose images bear another ID and may be this person's")
        elif not states:
            result.counts["holds"] += 1
            reopen_after_hold(session, exam_ids := purge.delete_hold(session, hold_id))
            for exam_id in exam_ids:
                copies.append(f"exam {exam_id}, which bears another ID and is no longer on hold")


def _delete_training_records(session: Session, patient: Patient, result: PurgeResult) -> None:
    records, copies = [], result.external_copies
    for record in purge.list_training_records(session, patient.names):
        if patient.matches_record(record.source, record.patient):
            records.append(record)
        elif patient.has_same_id(record.source, record.patient):
            result.ambiguous_sources.add(record.source)
    result.counts["training records"] = len(records)
    for model in purge.delete_training_records(session, records):
        copies.append(f"what {model} learnt from this person, and the data that it was trained on")


def _remove_held_out_scores(path: Path, patient: Patient, result: PurgeResult, dry_run: bool) -> None:
    stored = json.loads(path.read_bytes())
    roots = {tuple(root) for alias, root in stored["aliases"] if patient.matches_record(*alias)}
    aliases = {tuple(alias) for alias, root in stored["aliases"] if tuple(root) in roots}
    retained = {
        "aliases": [pair for pair in stored["aliases"] if tuple(pair[0]) not in aliases],
        "cases": [c for c in stored["cases"] if (c["case"]["source"], c["case"]["patient"]) not in aliases],
    }
    if aliases and not dry_run:
        with open_atomic(path) as file:
            file.write(json.dumps(stored | retained).encode())
    result.counts["held-out cases"] += len(stored["cases"]) - len(retained["cases"])
    result.ambiguous_sources |= {alias[0] for alias, _ in retained["aliases"] if patient.has_same_id(*alias)}


def _remove_report_rows(path: Path, patient: Patient) -> bool:
    """Delete table rows that start with the ID; they name no source. Return True if it occurs elsewhere."""
    name = f"({'|'.join(re.escape(escape(alias)) for alias in patient.names)})"
    page = path.read_text(encoding="utf-8")
    remaining = re.sub(rf"<tr>\s*<td[^>]*>{name}</td>.*?</tr>", "", page, flags=re.DOTALL)
    if remaining != page:
        with open_atomic(path) as file:
            file.write(remaining.encode())
    return bool(re.search(rf"(?<![^\W_]){name}(?![^\W_])", re.sub("<[^>]*>", " ", remaining)))


def _list_external_copies(session: Session) -> list[str]:
    directories = filter(os.path.exists, purge.list_copy_directories(session))
    known = "".join(f"\n    {directory}" for directory in directories)
    return [
        "images and reports in the PACS and other destinations, which may send them again",
        f"backups and exports{known and ', such as'}{known}",
    ]
