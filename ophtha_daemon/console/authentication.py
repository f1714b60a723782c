"""Verification of a name and password, locally or in the directory, and rechecks of directory sessions."""

import logging
import math
import threading

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from ophtha_daemon.console.sessions import DirectoryLogin
from ophtha_daemon.ldap import users
from ophtha_daemon.ldap.client import DirectoryError
from ophtha_daemon.store import accounts
from ophtha_daemon.store.audit import DAEMON
from ophtha_daemon.store.database import record_event
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Account, Role

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 60
_MAX_UNVERIFIED_SECONDS = 15 * 60
_HASH_SEMAPHORE = threading.Semaphore(2)  # Each Argon2 hash uses 64 MB.
_REJECTION_MESSAGE = "The name or the password is wrong."
_OUTAGE_MESSAGE = (
    "The hospital's directory is unavailable, so your password could not be checked. "
    "Try again later, or tell the administrator."
)


async def authenticate_user(
    request: Request, name: str, password: str
) -> tuple[Account, DirectoryLogin | None]:
    """Raise `HTTPException` on failure. A local account's name never reaches the directory.

    Directory requests are awaited on the event loop, so a hung server occupies no worker thread.
    """
    home = request.app.state.home
    if not home.settings.ldap.urls or await run_in_threadpool(_is_local_name, home, name):
        return await run_in_threadpool(
            verify_local_password, request, name, password, _REJECTION_MESSAGE
        ), None
    try:
        return await _authenticate_directory_user(request, name, password)
    except DirectoryError as error:
        log.warning("a directory sign-in failed: %s", error)
        raise HTTPException(503, _OUTAGE_MESSAGE) from None


def verify_local_password(request: Request, name: str, password: str, error_message: str) -> Account:
    """Return the account. Raise HTTP 429 if attempts are throttled, or 401 with `error_message`."""
    state, address = request.app.state, _get_client_address(request)
    with state.home.database.begin_read() as session:
        account = accounts.find_local_account(session, name)
    # Keyed by the hash, so that a password reset clears the account's delay.
    key = account.password_hash if account else _get_throttle_key(name)
    _check_delay(state.throttle.register_attempt(key, address))
    with _HASH_SEMAPHORE:
        is_valid = accounts.verify_password(account, password)
    if is_valid and account:
        state.throttle.record_success(key, address)
        return account
    # An unknown name is not recorded: it is often a password typed into the wrong field.
    record_attempt(request, "refuse sign-in", account.name if account else DAEMON)
    raise HTTPException(401, error_message)


async def recheck_directory_login(request: Request, login: DirectoryLogin) -> bool:
    """Return whether the session may continue, and store any change of role or full name."""
    state = request.app.state
    async with login.lock:
        if (now := state.sessions.clock()) - login.attempted_at >= _RECHECK_SECONDS:
            try:
                user = await users.find_user(state.ldap_client, login.typed_name)
            except DirectoryError as error:
                log.warning("a session could not be rechecked: %s", error)
            else:
                if not (user and user.role and user.has_credentials_of(login.user)):
                    return False
                if user != login.user:
                    await run_in_threadpool(_save_account, state.home, user, user.role)
                login.user, login.verified_at = user, now
            login.attempted_at = state.sessions.clock()
        return now - login.verified_at < _MAX_UNVERIFIED_SECONDS


def record_attempt(request: Request, action: str, author: str) -> None:
    with request.app.state.home.database.begin_write() as session:
        record_event(session, action, author=author, address=_get_client_address(request))


async def _authenticate_directory_user(
    request: Request, name: str, password: str
) -> tuple[Account, DirectoryLogin]:
    state, address = request.app.state, _get_client_address(request)
    key = _get_throttle_key(users.remove_domain_prefix(name))
    _check_delay(state.throttle.get_delay(key, address))
    user = await users.find_user(state.ldap_client, name)
    # Counted after the search, so that an outage throttles no one and all forms of a name share a count.
    key = user.directory_id if user else key
    _check_delay(state.throttle.register_attempt(key, address))
    if not user or not await users.verify_password(state.ldap_client, user, password):
        await run_in_threadpool(_record_rejection, request, user)
        raise HTTPException(401, f"{_REJECTION_MESSAGE} An expired or locked account is also refused.")
    state.throttle.record_success(key, address)
    if not user.role:
        await run_in_threadpool(_record_rejection, request, user)
        raise HTTPException(
            403, "Your account is disabled, or in none of Ophtha's groups. Ask the administrator."
        )
    account = await run_in_threadpool(_save_account, state.home, user, user.role)
    now = state.sessions.clock()
    return account, DirectoryLogin(name, user, verified_at=now, attempted_at=now)


def _is_local_name(home: Home, name: str) -> bool:
    with home.database.begin_read() as session:
        return accounts.find_local_account(session, name) is not None


def _save_account(home: Home, user: users.DirectoryUser, role: Role) -> Account:
    with home.database.begin_write() as session:
        return accounts.save_directory_account(session, user.directory_id, user.name, role, user.full_name)


def _record_rejection(request: Request, user: users.DirectoryUser | None) -> None:
    with request.app.state.home.database.begin_read() as session:
        account = user and accounts.find_directory_account(session, user.directory_id)
    record_attempt(request, "refuse sign-in", account.name if account else DAEMON)


def _get_throttle_key(name: str) -> str:
    return accounts.normalise_name(name)[:100]


def _check_delay(delay_seconds: float) -> None:
    if seconds := math.ceil(delay_seconds):
        delay = f"{seconds} seconds" if seconds < 100 else f"{math.ceil(seconds / 60)} minutes"
        raise HTTPException(429, f"Too many wrong passwords. Try again in {delay}.")


def _get_client_address(request: Request) -> str:
    return request.client.host if request.client else ""
