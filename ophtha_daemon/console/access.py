"""Authentication: sign-in, sign-out, password changes and the dependency that protects every route."""

import logging
import re
from typing import Annotated, Any

from fastapi import APIRouter, Form, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from starlette.background import BackgroundTask
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette_wtf.util import validate_csrf
from wtforms import ValidationError

from ophtha_daemon.console import authentication
from ophtha_daemon.console.rendering import CSRF_FIELD, SIGN_IN_PATH, SIGNING_KEY, render_template
from ophtha_daemon.console.request_context import RequestContext, UserContext
from ophtha_daemon.console.sessions import DirectoryLogin, LoginSession
from ophtha_daemon.core.processes import format_exception_location
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store import accounts
from ophtha_daemon.store.database import ACTING_ACCOUNT, StoreError
from ophtha_daemon.store.tables import Account, Role

router = APIRouter()
Field = Annotated[str, Form()]

log = logging.getLogger(__name__)

_SIGN_OUT_PATH = "/sign-out"
_SAFE_METHODS = ("GET", "HEAD")
_STALE_FORM_MESSAGE = "That page had been open too long, so nothing was done."


class SignInRequiredError(Exception):
    pass


class SessionCookieGuard:
    """Redirects another site's form, which the browser submits without the session cookie.

    Any page in response would set a new cookie over the withheld one, and so sign the user out.
    """

    def __init__(self, app: ASGIApp, cookie_name: str) -> None:
        self._app, self._cookie_name = app, cookie_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["method"] not in _SAFE_METHODS:
            request = Request(scope)
            is_form = "text/html" in request.headers.get("Accept", "")
            if is_form and self._cookie_name not in request.cookies and not _is_same_origin(request):
                return await RedirectResponse(SIGN_IN_PATH, 303)(scope, receive, send)
        return await self._app(scope, receive, send)


async def require_sign_in(request: Request) -> None:
    """Check the session and the CSRF token. As an application-wide dependency, it covers new routes too."""
    if request.scope["route"].path in (SIGN_IN_PATH, _SIGN_OUT_PATH):
        return
    request.state.context = context = await _authenticate_request(request)
    ACTING_ACCOUNT.set(context.user_name)
    if request.method not in _SAFE_METHODS:
        await _require_csrf_token(request)


@router.get(SIGN_IN_PATH)
async def show_sign_in_page(request: Request, then: str = "/") -> Response:
    return await _render_sign_in_form(request, 200, next_url=then, name="", error=None)


@router.post(SIGN_IN_PATH)
async def handle_sign_in(
    request: Request, name: Field = "", password: Field = "", then: Field = "/", csrf_token: Field = ""
) -> Response:
    try:
        if not _is_valid_csrf_token(request, csrf_token):
            raise HTTPException(403, f"{_STALE_FORM_MESSAGE} Sign in again.")
        account, directory_login = await authentication.authenticate_user(request, name, password)
    except HTTPException as error:
        return await _render_sign_in_form(
            request, error.status_code, next_url=then, name=name, error=error.detail
        )
    await run_in_threadpool(authentication.record_attempt, request, accounts.SIGN_IN, account.name)
    _start_session(request, account, directory_login)
    # Prevent an open redirect: `then` must be a path of the console.
    return RedirectResponse(then if re.fullmatch(r"/(\w[\w/.:?=&%-]*|\?[\w=&-]*)?", then) else "/", 303)


@router.post(_SIGN_OUT_PATH)
async def handle_sign_out(request: Request) -> Response:
    """Needs no current CSRF token, database, directory or worker thread."""
    if not _is_same_origin(request):
        await _require_csrf_token(request)
    login = _close_session(request)
    task = BackgroundTask(_record_sign_out, request, login.name) if login else None
    return RedirectResponse(SIGN_IN_PATH, 303, background=task)


@router.get("/account")
def show_account_page(context: UserContext) -> Response:
    return _render_account_page(context, 200, error=None)


@router.post("/account")
def change_password(
    context: UserContext, current: Field = "", new: Field = "", repeated: Field = ""
) -> Response:
    request = context.request
    try:
        with context.home.database.begin_read() as session:
            accounts.get_account(session, context.user_name)  # Raises for a directory user.
        authentication.verify_local_password(
            request, context.user_name, current, "The current password is wrong."
        )
        if new != repeated:
            raise OphthaError("The two new passwords differ.")
        with context.home.database.begin_write() as session:
            account = accounts.get_account(session, context.user_name)
            accounts.set_password(session, account, new)
    except (HTTPException, OphthaError) as error:
        return _render_account_page(context, 400, error=getattr(error, "detail", error))
    notice = "Your password is changed, and you are signed out everywhere else."
    _start_session(request, account, None, notice=notice)
    return RedirectResponse("/", 303)


async def _authenticate_request(request: Request) -> RequestContext:
    state, token = request.app.state, request.session.get("token", "")
    if not (login := state.sessions.resume_session(token, is_idle="X-Idle" in request.headers)):
        raise SignInRequiredError
    # If the database fails below, this context gives the error page its sign-out button.
    request.state.context = RequestContext(request, state.home, login.name, False, login.data)
    is_permitted = not login.directory_login or await authentication.recheck_directory_login(
        request, login.directory_login
    )
    account = await run_in_threadpool(_find_account, request, login.name)
    if not (is_permitted and account and account.password_hash == login.password_hash):
        state.sessions.close_session(token)
        raise SignInRequiredError
    return RequestContext(request, state.home, account.name, account.role is Role.ADMINISTRATOR, login.data)


def _find_account(request: Request, name: str) -> Account | None:
    with request.app.state.home.database.begin_read() as session:
        return accounts.find_account(session, name)


def _has_accounts(request: Request) -> bool:
    with request.app.state.home.database.begin_read() as session:
        return bool(accounts.list_accounts(session))


def _record_sign_out(request: Request, name: str) -> None:
    try:
        authentication.record_attempt(request, "sign out", name)
    except StoreError as error:
        log.warning(
            "the sign-out of %s is not in the audit trail: %s", name, format_exception_location(error)
        )


async def _render_sign_in_form(request: Request, status: int, **values: Any) -> Response:
    """After a sign-out, this makes no query, so it also works during a database outage."""
    state = request.app.state
    has_directory = bool(state.home.settings.ldap.urls)
    has_accounts = (
        has_directory or state.sessions.has_started_session or await run_in_threadpool(_has_accounts, request)
    )
    return render_template(
        request, "sign_in.html", status, has_accounts=has_accounts, has_directory=has_directory, **values
    )


def _render_account_page(context: RequestContext, status: int, error: object) -> Response:
    account = _find_account(context.request, context.user_name)
    return render_template(context.request, "account.html", status, account=account, error=error)


def _start_session(
    request: Request, account: Account, directory_login: DirectoryLogin | None, **data: str
) -> None:
    _close_session(request)
    login = request.app.state.sessions.start_session(account.name, account.password_hash, directory_login)
    login.data.update(data)
    request.session["token"] = login.token


def _close_session(request: Request) -> LoginSession | None:
    token = request.session.get("token", "")
    request.session.clear()
    return request.app.state.sessions.close_session(token)


def _is_same_origin(request: Request) -> bool:
    """Browsers set these headers, and no page can. `Origin` serves those without `Sec-Fetch-Site`."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    return request.headers.get("Origin", "").partition("://")[2] == request.url.netloc


async def _require_csrf_token(request: Request) -> None:
    token = request.headers.get("X-CSRF-Token") or (await request.form()).get(CSRF_FIELD)
    if not _is_valid_csrf_token(request, str(token or "")):
        raise HTTPException(403, f"{_STALE_FORM_MESSAGE} Reload it and try again.")


def _is_valid_csrf_token(request: Request, token: str) -> bool:
    try:
        validate_csrf(request, token, SIGNING_KEY, CSRF_FIELD)
    except ValidationError:
        return False
    return True
