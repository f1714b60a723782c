"""The routes that open pages call: urgent alerts and the idle lock. None returns patient data."""

from collections.abc import Iterable

from fastapi import APIRouter

from ophtha_daemon.console.request_context import RequestContext, UserContext
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.urgent_exams import UrgentKey, list_urgent_keys

router = APIRouter()


class UrgentAlerts:
    """Numbers the urgent results that appear during one sign-in, so that all its pages announce them."""

    def __init__(self, initial_keys: Iterable[UrgentKey]) -> None:
        self._numbers = dict.fromkeys(initial_keys, 0)
        self._last_number = self._dismissed_number = 0

    def update_keys(self, urgent_keys: Iterable[UrgentKey]) -> dict[str, int]:
        """Return the count of undismissed alerts, and the number that dismisses them."""
        previous, self._last_number = self._numbers, self._last_number + 1
        self._numbers = {key: previous.get(key, self._last_number) for key in urgent_keys}
        pending = [number for number in self._numbers.values() if number > self._dismissed_number]
        return {"new_count": len(pending), "alert_number": max(pending, default=0)}

    def dismiss_keys(self, keys: Iterable[UrgentKey]) -> None:
        self._numbers = self._numbers | dict.fromkeys(keys, 0)

    def dismiss_numbers_up_to(self, alert_number: int) -> None:
        self._dismissed_number = max(self._dismissed_number, min(alert_number, self._last_number))


def get_urgent_alerts(context: RequestContext, session: Session) -> UrgentAlerts:
    """The exams that are urgent at the first call of a sign-in are not new."""
    if "urgent alerts" not in context.session_data:
        context.session_data["urgent alerts"] = UrgentAlerts(list_urgent_keys(session))
    return context.session_data["urgent alerts"]


@router.get("/urgent")
def get_urgent_status(context: UserContext) -> dict[str, int]:
    with context.home.database.begin_read() as session:
        alerts, keys = get_urgent_alerts(context, session), list_urgent_keys(session)
    return {"count": len(keys)} | alerts.update_keys(keys)


@router.get("/signed-in")
def get_blind_status(context: UserContext) -> dict[str, int]:
    """Polled by blind pages. It omits the urgent count, because 0 would reveal the model's result."""
    return {name: value for name, value in get_urgent_status(context).items() if name != "count"}


@router.post("/urgent/dismiss", status_code=204)
def dismiss_alerts(context: UserContext, alert_number: int) -> None:
    with context.home.database.begin_read() as session:
        get_urgent_alerts(context, session).dismiss_numbers_up_to(alert_number)


@router.post("/lock", status_code=204)
def close_idle_session(context: UserContext) -> None:
    """Unlike signing out, this keeps the cookie, whose CSRF secret other tabs' sign-in forms use."""
    context.request.app.state.sessions.close_session(context.request.session["token"])
