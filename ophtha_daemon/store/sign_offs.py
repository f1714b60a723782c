"""Signing an exam. `store.sign_off_queries` reads the sign-offs."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from ophtha_daemon.core.sign_offs import SignedEye, SignOff
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.models.task_registry import TASK_SPECS
from ophtha_daemon.store import exam_history, eye_results, queue
from ophtha_daemon.store.database import Session, get_current_time, record_event
from ophtha_daemon.store.instances import list_exam_instances
from ophtha_daemon.store.sign_off_queries import SIGNED_EYES, list_sign_offs
from ophtha_daemon.store.sign_off_tables import StoredSignOff
from ophtha_daemon.store.tables import Exam
from ophtha_daemon.store.watched_files import is_provisional_report, is_unidentified

MAX_NAME_LENGTH = 64
"""The limit of a DICOM person name."""
MAX_NOTE_LENGTH = 1000

_PERSON_NAME = re.compile(r"[^=^\\]*(\^[^=^\\]*){0,4}")


class StaleSignOffError(OphthaError):
    """The exam's report, images or sign-offs changed after they were displayed."""


def sign_exam(
    session: Session,
    exam_id: int,
    eyes: Sequence[SignedEye],
    *,
    account: str,
    signer_name: str,
    displayed_revision: int,
    displayed_sign_off_count: int,
) -> SignOff:
    """Store a sign-off and queue its revision. It amends the previous sign-off of `account`, if any.

    The sign-offs of other accounts stay current, and the new report quotes them.

    `eyes` has one entry for each key of `eye_results.group_image_ids_by_eye`, with the displayed image IDs.
    `displayed_revision` is the revision number of `exam_history.get_current_report`, and
    `displayed_sign_off_count` is the length of `list_sign_offs`, both as of the display.
    Raise `StaleSignOffError` if any of these has changed, and `OphthaError` for invalid input.
    """
    if (exam := session.get(Exam, exam_id, with_for_update=True)) is None:
        raise OphthaError(f"There is no exam {exam_id}.")
    if is_unidentified(session, exam.id):
        raise OphthaError("This exam's patient is not confirmed. Assign its files, then sign it.")
    signer_name = signer_name.strip()
    _validate_signer_name(signer_name)
    for eye in eyes:
        _validate_eye(exam.task, eye)
    history = list_sign_offs(session, exam.id)
    if len(history) != displayed_sign_off_count:
        raise StaleSignOffError("This exam has been signed since it was shown. Look again, then sign.")
    _check_displayed_exam(session, exam, eyes, displayed_revision)
    ordered = sorted(eyes, key=lambda eye: (("R", "L", None).index(eye.eye), eye.eye_key))
    signed_eyes = tuple(replace(eye, image_ids=tuple(sorted(eye.image_ids))) for eye in ordered)
    revision = queue.add_signed_revision(session, exam)
    row = StoredSignOff(
        revision_id=revision.id,
        exam_id=exam.id,
        number=len(history) + 1,
        account=account,
        signer_name=signer_name,
        signed_at=get_current_time(session),
        eyes=SIGNED_EYES.dump_python(signed_eyes, mode="json"),
    )
    session.add(row)
    session.flush()
    eye_results.update_worklist_fields(session, exam)
    action = "amend sign-off" if any(previous.account == account for previous in history) else "sign off"
    details = {"sign_off": row.number, "revision": revision.number}
    record_event(session, action, details, author=account, exam=exam.id)
    return SignOff(row.number, account, signer_name, row.signed_at, revision.number, signed_eyes)


def _check_displayed_exam(session: Session, exam: Exam, eyes: Sequence[SignedEye], revision: int) -> None:
    ids_by_eye = eye_results.group_image_ids_by_eye(session, exam.id)
    if sorted((eye.eye_key, sorted(eye.image_ids)) for eye in eyes) != sorted(ids_by_eye.items()):
        raise StaleSignOffError(
            "This exam's images have changed since they were shown. Look again, then sign."
        )
    if (report := exam_history.get_current_report(session, exam)) is None:
        raise OphthaError("This exam has no report yet. Sign it when it has one.")
    # A signed revision repeats the model's result, so it does not make the display stale.
    model_revision = max(row.number for row in exam.revisions if row.reported_analysis and not row.is_signed)
    if not model_revision <= revision <= report.revision.number:
        raise StaleSignOffError("This exam has a newer report than the one shown. Look again, then sign.")
    if set(report.revision.image_ids) != set().union(*ids_by_eye.values()):
        raise StaleSignOffError("Some images of this exam are not analysed yet. Sign it when they are.")
    if is_provisional_report(session, report):
        raise StaleSignOffError("This exam's files were assigned after its report. Sign the next report.")
    if not (report.study_attributes or all(row.file for row in list_exam_instances(session, exam.id))):
        raise OphthaError("This exam's files are no longer kept here. Have it reprocessed, then sign it.")


def _validate_signer_name(name: str) -> None:
    groups = name.split("=")
    if not any(map(str.isalpha, name)) or len(name) > MAX_NAME_LENGTH or _has_control_characters(name):
        raise OphthaError(f"Enter your full name, in at most {MAX_NAME_LENGTH} characters.")
    if len(groups) > 3 or not all(map(_PERSON_NAME.fullmatch, groups)):
        raise OphthaError("A name has no backslash, at most two = and at most four ^ between them.")


def _validate_eye(task: Task, eye: SignedEye) -> None:
    if eye.outcome not in (outcomes := (*TASK_SPECS[task].outcomes, Outcome.UNGRADABLE)):
        raise OphthaError(f"Choose one of: {', '.join(outcomes)}.")
    if eye.is_measurement_rejected and task is not Task.GLAUCOMA:
        raise OphthaError("Only a glaucoma exam has measurements to reject.")
    if len(eye.note) > MAX_NOTE_LENGTH or _has_control_characters(re.sub(r"[\t\r\n]", "", eye.note)):
        raise OphthaError(f"A note is plain text of at most {MAX_NOTE_LENGTH} characters.")


def _has_control_characters(text: str) -> bool:
    """Surrogates count too, since UTF-8 cannot encode them."""
    return any(unicodedata.category(character) in ("Cc", "Cs") for character in text)
