"""Console accounts: local ones with an Argon2id password hash, and those of directory users."""

import itertools
import re
import secrets
import unicodedata
from collections.abc import Sequence
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError
from sqlalchemy import exists, select

from ophtha_daemon.core.person_names import build_person_name
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store.audit import DAEMON
from ophtha_daemon.store.database import Session, acquire_lock, get_current_time, record_event
from ophtha_daemon.store.sign_off_tables import StoredSignOff
from ophtha_daemon.store.tables import Account, Event, Review, Role

MIN_PASSWORD_LENGTH, MAX_PASSWORD_LENGTH = 12, 256
SIGN_IN = "sign in"

_NAME_PATTERN = re.compile(r"\w[\w.@-]{0,63}")
_HASHER = PasswordHasher()


def normalise_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().lower()


def find_account(session: Session, name: str) -> Account | None:
    name = normalise_name(name)
    return session.get(Account, name) if _NAME_PATTERN.fullmatch(name) else None


def find_local_account(session: Session, name: str) -> Account | None:
    account = find_account(session, name)
    return account if account and not account.directory_id else None


def find_directory_account(session: Session, directory_id: str) -> Account | None:
    return session.scalar(select(Account).where(Account.directory_id == directory_id))


def get_account(session: Session, name: str) -> Account:
    """Return the local account `name`, for modification."""
    if not (account := find_account(session, name)):
        raise OphthaError(f'Account "{name}" does not exist. `ophtha users list` lists the accounts.')
    if account.directory_id:
        raise OphthaError(
            f'Account "{account.name}" is a directory user\'s. Make the change in the directory.'
        )
    return account


def get_person_name(session: Session, name: str) -> str:
    """Return a valid DICOM person name for the author `name`: its account's full name, or else `name`."""
    account = find_account(session, name)
    return (account and account.full_name) or build_person_name(name)


def list_accounts(session: Session) -> Sequence[Account]:
    return session.scalars(select(Account).order_by(Account.name)).all()


def check_name_available(session: Session, name: str) -> None:
    if not _NAME_PATTERN.fullmatch(normalise_name(name)):
        raise OphthaError("An account name must be 1 to 64 letters, digits and . _ - @, with no space.")
    if normalise_name(name) == DAEMON:
        raise OphthaError(f'The name "{DAEMON}" is reserved for the audit trail. Choose another name.')
    if account := find_account(session, name):
        hint = (
            "It is a directory user's." if account.directory_id else "Use `ophtha users password` or `role`."
        )
        raise OphthaError(f'Account "{account.name}" already exists. {hint}')


def check_name_has_no_authorship(session: Session, name: str) -> None:
    """An account can amend every review and sign-off that is stored under its name."""
    if _is_author(session, name := normalise_name(name)):
        raise OphthaError(
            f'The removed account "{name}" has reviews or sign-offs, which a new account of that name could '
            "amend. Choose another name or, if that person has returned, add --same-person."
        )


def add_account(session: Session, name: str, role: Role, password: str, full_name: str = "") -> Account:
    acquire_lock(session, "accounts")
    check_name_available(session, name)
    name = normalise_name(name)
    password_hash = _compute_hash(name, password)
    account = Account(name=name, role=role, password_hash=password_hash, full_name=full_name)
    return _insert_account(session, account)


def save_directory_account(
    session: Session, directory_id: str, name: str, role: Role, full_name: str
) -> Account:
    """Create or update the account of `directory_id`. Its name identifies an author and never changes."""
    acquire_lock(session, "accounts")
    if not (account := find_directory_account(session, directory_id)):
        name = _find_unused_name(session, name)
        account = Account(
            name=name, role=role, password_hash="", full_name=full_name, directory_id=directory_id
        )
        return _insert_account(session, account, author=DAEMON)
    if account.role is not role:
        set_role(session, account, role, author=DAEMON)
    if account.full_name != full_name:
        set_full_name(session, account, full_name, author=DAEMON)
    return account


def set_password(session: Session, account: Account, password: str) -> None:
    """Invalidates the account's sessions, which are bound to the password hash."""
    account.password_hash = _compute_hash(account.name, password)
    record_event(session, "change password", account=account.name)


def set_role(session: Session, account: Account, role: Role, *, author: str = "") -> None:
    account.role = role
    record_event(session, "change role", author=author, account=account.name, role=role)


def set_full_name(session: Session, account: Account, full_name: str, *, author: str = "") -> None:
    """`full_name` is a DICOM person name, or empty."""
    account.full_name = full_name
    record_event(session, "change full name", author=author, account=account.name, full_name=full_name)


def remove_account(session: Session, account: Account) -> None:
    session.delete(account)
    record_event(session, "remove account", account=account.name)


def verify_password(account: Account | None, password: str) -> bool:
    """Without an `account`, verify a dummy hash, so that timing does not reveal which names exist."""
    password_hash = account.password_hash if account else _get_dummy_hash()
    try:
        return _HASHER.verify(password_hash, _normalise_password(password))
    except VerificationError, InvalidHashError:
        return False


def _insert_account(session: Session, account: Account, *, author: str = "") -> Account:
    account.created_at = get_current_time(session)
    session.add(account)
    record_event(session, "add account", author=author, account=account.name, role=account.role)
    return account


def _find_unused_name(session: Session, directory_name: str) -> str:
    """Append -2, -3 ... to a name that an account has or had, so that no one inherits another's reviews."""
    stem = re.sub(r"^\W|[^\w.@-]", "_", normalise_name(directory_name))[:56] or "_"
    candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in candidates if not _is_name_used(session, name))


def _is_name_used(session: Session, name: str) -> bool:
    has_signed_in = exists().where(Event.action == SIGN_IN, Event.author == name)
    is_taken = name == DAEMON or find_account(session, name) or session.scalar(select(has_signed_in))
    return bool(is_taken) or _is_author(session, name)


def _is_author(session: Session, name: str) -> bool:
    has_review = exists().where(Review.author == name)
    return bool(session.scalar(select(has_review | exists().where(StoredSignOff.account == name))))


def _compute_hash(name: str, password: str) -> str:
    password = _normalise_password(password)
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        limits = f"{MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH}"
        raise OphthaError(f"A password is {limits} characters. Try a few unrelated words.")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in password):
        raise OphthaError("A password is one line of UTF-8 text, with no tab or other control character.")
    if normalise_name(password) == name or len(set(password)) < 4:
        raise OphthaError("That password is too easy to guess. Try a few unrelated words.")
    return _HASHER.hash(password)


def _normalise_password(password: str) -> str:
    """Terminals and browsers can compose accents differently, and a file can have trailing whitespace."""
    return unicodedata.normalize("NFKC", password).strip()


@cache
def _get_dummy_hash() -> str:
    return _HASHER.hash(secrets.token_hex())
