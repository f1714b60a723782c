"""The FastAPI application: routes, security headers and error responses."""

import logging
import time
from http import HTTPStatus
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.sessions import SessionMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ophtha_daemon.console import (
    access,
    drift,
    held_files,
    models,
    operations,
    polling,
    report_pages,
    worklist,
)
from ophtha_daemon.console.exam import images, labelling, page, review_submission
from ophtha_daemon.console.rendering import (
    SIGNING_KEY,
    build_security_policy,
    build_sign_in_url,
    render_template,
)
from ophtha_daemon.console.sessions import Clock, LoginThrottle, SessionStore
from ophtha_daemon.core.processes import format_exception_location
from ophtha_daemon.ldap.client import LdapClient
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store.database import DatabaseUnavailableError
from ophtha_daemon.store.home import Home

log = logging.getLogger(__name__)

_MAX_REQUEST_BYTES = 2**20
_SECURITY_HEADERS = {
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _get_uptime_seconds() -> float:
    """Unlike `time.monotonic`, this counts while the server is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def create_app(home: Home, clock: Clock = _get_uptime_seconds) -> FastAPI:
    settings = home.settings.console
    app = FastAPI(
        dependencies=[Depends(access.require_sign_in)],
        openapi_url=None,
        redirect_slashes=False,
        max_body_size=_MAX_REQUEST_BYTES,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.home, app.state.throttle = home, LoginThrottle(clock)
    app.state.sessions = SessionStore(60 * settings.session_minutes, clock)
    app.state.ldap_client = LdapClient(home.settings.ldap, home.directory)
    for module in (polling, report_pages, held_files):
        app.include_router(module.router)
    for module in (access, worklist, page, images, review_submission, labelling, operations, models, drift):
        app.include_router(module.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for exception_type in (HTTPException, RequestValidationError, OphthaError, access.SignInRequiredError):
        app.add_exception_handler(exception_type, _render_error)
    cookie_name = f"ophtha-{settings.port}"  # Cookies are shared between a host's ports.
    app.add_middleware(access.SessionCookieGuard, cookie_name)
    app.add_middleware(_SecurityMiddleware)
    app.add_middleware(
        SessionMiddleware,
        secret_key=SIGNING_KEY,
        session_cookie=cookie_name,
        max_age=None,
        https_only=settings.tls,
    )
    return app


class _SecurityMiddleware:
    """Sets the security headers, and logs exceptions without their messages, which can hold patient data."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_response_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal is_response_started
            if message["type"] == "http.response.start":
                is_response_started, headers = True, MutableHeaders(scope=message)
                headers["Cache-Control"] = "no-cache" if scope["path"].startswith("/static/") else "no-store"
                # The page of `show_pdf_page` embeds the PDF.
                ancestors = "'self'" if scope["path"].endswith("/report.pdf") else "'none'"
                headers.setdefault(
                    "Content-Security-Policy", build_security_policy(frame_ancestors=ancestors)
                )
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        except Exception as error:
            log.error("%s", format_exception_location(error))
            if not is_response_started:
                await _render_error(Request(scope), error)(scope, receive, send_with_headers)
        return None


def _render_error(request: Request, error: Exception) -> Response:
    accepts_html = "text/html" in request.headers.get("Accept", "")
    match error:
        case access.SignInRequiredError() if accepts_html:
            return RedirectResponse(build_sign_in_url(request), 303)
        case access.SignInRequiredError():
            status, message = 401, "You are signed out. Reload the page and sign in again."
        case HTTPException(status_code=404, detail="Not Found"):
            status, message = 404, "There is no such page."
        case HTTPException():
            status, message = error.status_code, error.detail
        case RequestValidationError():
            fields = sorted({str(detail["loc"][1]) for detail in error.errors() if len(detail["loc"]) > 1})
            status, message = 400, f"The address or form has no valid {', '.join(fields) or 'content'}."
        case OphthaError():
            status, message = 400, str(error)
        case DatabaseUnavailableError():
            status, message = 503, "The database does not answer. Try again, or tell the administrator."
        case _:
            status, message = 500, "Ophtha could not make this page. Its log says where the fault lies."
    if accepts_html:
        return render_template(request, "error.html", status, status=HTTPStatus(status), message=message)
    return JSONResponse({"detail": message}, status)
