"""Patient keys, and comparison of patient names and birth dates."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from ophtha_daemon.core.names import decompose_letters
from ophtha_daemon.store import patients
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.tables import Identity, Instance


def is_placeholder(patient_id: str, placeholders: Collection[str]) -> bool:
    """Return whether `patient_id` is empty, zeros, punctuation or a spelling of one of `placeholders`."""
    letters = _normalise_text(patient_id)
    return not letters.strip("0") or letters in map(_normalise_text, placeholders)


def build_study_key(study_uid: str) -> str:
    return patients.STUDY_KEY_PREFIX + study_uid


def build_patient_key(instance: Instance, placeholders: Collection[str] = ()) -> str:
    """Hash the issuer and patient ID. Many patients share a placeholder ID, so its key is the study's."""
    if is_placeholder(instance.patient_id, placeholders):
        return build_study_key(instance.study_uid)
    return hashlib.sha256(json.dumps([instance.issuer, instance.patient_id]).encode()).hexdigest()


def has_real_id(instance: Instance) -> bool:
    return not instance.patient_key.startswith(patients.STUDY_KEY_PREFIX)


def is_same_patient(first: Identity | Instance, second: Instance) -> bool:
    """Compare names and birth dates, ignoring case, accents, titles, initials, order and missing parts."""
    birth_dates = {_normalise_text(row.birth_date).lstrip("0") for row in (first, second)} - {""}
    # A name has up to three component groups, such as romaji, kanji and kana, which are compared pairwise.
    spellings = zip(first.patient_name.split("="), second.patient_name.split("="), strict=False)
    return len(birth_dates) < 2 and all(_are_names_compatible(*pair) for pair in spellings)


def accept_identity(session: Session, instance: Instance, identities: Iterable[Identity]) -> None:
    """Add the identity of `instance`, or complete its match: a sparse identity would match any patient."""
    if match := find_identity(identities, instance):
        names = match.patient_name, instance.patient_name
        match.patient_name = max(names, key=lambda name: len(_normalise_text(name)))
        match.birth_date = match.birth_date if match.birth_date.strip("0") else instance.birth_date
    else:
        patients.add_identity(session, instance.patient_key, instance.patient_name, instance.birth_date)


def find_identity(identities: Iterable[Identity], instance: Instance) -> Identity | None:
    return next((identity for identity in identities if is_same_patient(identity, instance)), None)


@lru_cache(maxsize=256)
def _normalise_text(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


@lru_cache(maxsize=256)
def _are_names_compatible(first: str, second: str) -> bool:
    names, other_names = _split_name(first), _split_name(second)
    unmatched, candidates = sorted((names - other_names, other_names - names), key=len)
    return all(any(name == other[0] or other == name[0] for other in candidates) for name in unmatched)


def _split_name(spelling: str) -> set[str]:
    """Return the family, given and middle names without Latin accents."""
    text = decompose_letters(" ".join(spelling.split("^")[:3]))
    # Marks of other scripts distinguish names, so they remain. An umlaut may be written as a following e.
    text = re.sub("[\u0300-\u036f'\u2019]|(?<=[aou])e", "", text)
    return set(re.split(r"[\s,._-]+", text)) - {""}
