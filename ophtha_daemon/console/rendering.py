"""The Jinja environment, with autoescaping, and its filters and globals."""

import datetime
import secrets
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette_wtf.util import generate_csrf

from ophtha_daemon import __version__
from ophtha_daemon.models.evaluation.formatting import format_cell
from ophtha_daemon.reports import messages
from ophtha_daemon.store.accounts import MIN_PASSWORD_LENGTH
from ophtha_daemon.store.audit import NOT_ANALYSED
from ophtha_daemon.store.reviews import MAX_NOTE_LENGTH

CSRF_FIELD = "csrf_token"
SIGN_IN_PATH = "/sign-in"
SIGNING_KEY = secrets.token_urlsafe()
"""Signs cookies and CSRF tokens. Sessions end with the process, so the key is not stored."""

_TASK_NAMES = {task: messages.to_sentence_case(disease) for task, disease in messages.DISEASES.items()}


def format_timestamp(value: datetime.datetime | str) -> str:
    local = (datetime.datetime.fromisoformat(value) if isinstance(value, str) else value).astimezone()
    return f"{messages.format_date(local)}, {local:%H:%M}"


def format_date(date: datetime.date | str | None) -> str:
    """A string that is not an ISO date is returned unchanged."""
    if not date:
        return "Not stated"
    try:
        return messages.format_date(datetime.date.fromisoformat(date) if isinstance(date, str) else date)
    except ValueError:
        return str(date)


_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "format_timestamp": format_timestamp,
    "format_date": format_date,
    "format_name": messages.format_person_name,
    "format_task": _TASK_NAMES.__getitem__,
    "format_cell": format_cell,
    "format_number": "{:,}".format,
    "format_sentence": messages.format_sentence,
}
_TEMPLATES.globals |= {"VERSION": __version__, "TASK_NAMES": _TASK_NAMES, "NOT_ANALYSED": NOT_ANALYSED}
_TEMPLATES.globals |= {"MIN_PASSWORD_LENGTH": MIN_PASSWORD_LENGTH, "MAX_NOTE_LENGTH": MAX_NOTE_LENGTH}
_TEMPLATES.globals["messages"] = messages


def build_security_policy(*, frame_ancestors: str = "'none'", **sources: str) -> str:
    """Return the Content-Security-Policy. `sources` overrides directives by prefix: `img` sets `img-src`."""
    defaults = dict.fromkeys(("script", "style", "connect"), "'self'") | {"img": "'self' blob:"}
    directives = "".join(f"{name}-src {value}; " for name, value in (defaults | sources).items())
    directives += f"form-action 'self'; base-uri 'none'; frame-ancestors {frame_ancestors}"
    return f"default-src 'none'; {directives}"


def build_sign_in_url(request: Request) -> str:
    """Return the URL of a sign-in form that returns to the page of a GET `request`."""
    url = request.url.path + (f"?{request.url.query}" if request.url.query else "")
    return SIGN_IN_PATH + (f"?{urlencode({'then': url})}" if request.method == "GET" and url != "/" else "")


def render_template(request: Request, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    token = generate_csrf(request, SIGNING_KEY, CSRF_FIELD)
    defaults = {
        "csrf_token": token,
        "csrf_input": Markup('<input type="hidden" name="{}" value="{}">').format(CSRF_FIELD, token),
        "context": getattr(request.state, "context", None),
        "path": request.url.path,
        "is_demonstration": request.app.state.home.settings.site.demonstration,
        "notice": None,
        "sign_in_url": build_sign_in_url(request),
        "timeout_seconds": 60 * request.app.state.home.settings.console.session_minutes,
    }
    return HTMLResponse(_TEMPLATES.get_template(template).render(defaults | values), status)
