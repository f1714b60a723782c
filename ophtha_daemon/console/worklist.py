"""The worklist page: exams ordered by worklist priority."""

import math
import secrets
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from cachetools import LRUCache
from fastapi import APIRouter, Form, Query, Response
from pydantic import BaseModel, Field

from ophtha_daemon.console.exam_table import build_entries
from ophtha_daemon.console.polling import get_urgent_alerts
from ophtha_daemon.console.request_context import UserContext
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store import registry, worklist
from ophtha_daemon.store.tables import WorklistPriority
from ophtha_daemon.store.urgent_exams import list_urgent_keys

PAGE_SIZE = 50
MAX_EXACT_COUNT = 1000
_MAX_SEARCH_LENGTH = 100
_MAX_STORED_SEARCHES = 100
_SearchText = Annotated[str, Form(max_length=_MAX_SEARCH_LENGTH)]
_GROUPS = {
    "urgent": ("Urgent", worklist.URGENT_PRIORITIES),
    "indeterminate": ("Indeterminate", (WorklistPriority.INDETERMINATE,)),
    "glaucoma": ("Signs of glaucoma", (WorklistPriority.GLAUCOMA,)),
    "ungradable": ("Ungradable", (WorklistPriority.UNGRADABLE,)),
    "unread": ("No result yet", (WorklistPriority.UNREPORTED,)),
    "clear": ("No signs seen", (WorklistPriority.CLEAR,)),
}

router = APIRouter()


class WorklistQuery(BaseModel):
    """The URL parameters. `search` is a token, never the search text, because URLs are logged."""

    group: Literal["", "urgent", "indeterminate", "glaucoma", "ungradable", "unread", "clear"] = ""
    review: Literal["open", "done", "any"] = "open"
    task: Task | Literal[""] = ""
    days: Annotated[int, Field(ge=0, le=36_500)] = 0
    order: Literal["pressing", "newest"] = "pressing"
    search: str = ""
    page: Annotated[int, Field(ge=1, le=2**31)] = 1

    def build_url(self, **changes: Any) -> str:
        values = self.model_copy(update={"page": 1} | changes).model_dump(exclude_defaults=True)
        return f"/?{urlencode(values)}" if values else "/"


@router.get("/")
def show_worklist(context: UserContext, query: Annotated[WorklistQuery, Query()]) -> Response:
    text = context.session_data.get("searches", {}).get(query.search, "")
    if query.search and not text:
        return context.build_redirect("/", "That search has ended. Search again.")
    is_reviewed = {"open": False, "done": True}.get(query.review)
    exam_filter = worklist.WorklistFilter(is_reviewed, query.task or None, query.days, text)
    max_count = max(MAX_EXACT_COUNT, query.page * PAGE_SIZE)  # Counts are exact up to the end of this page.
    with context.home.database.begin_read() as session:
        counts = worklist.count_by_priority(session, exam_filter, max_count + 1)
        priorities = _GROUPS[query.group][1] if query.group else WorklistPriority
        groups: dict[Any, int] = {(key,): counts[key] for key in priorities if counts[key]}
        total = sum(groups.values())
        if query.order == "newest":
            groups = {sum(groups, ()): total}
        last_page = max(1, math.ceil(total / PAGE_SIZE))
        query.page = min(query.page, last_page)
        page = range((query.page - 1) * PAGE_SIZE, query.page * PAGE_SIZE)
        exams = worklist.list_page(session, exam_filter, groups, page)
        alerts = get_urgent_alerts(context, session)
        if query.group == "urgent":  # In another list, a new urgent exam can be out of view.
            exam_ids = {exam.id for exam in exams}
            alerts.dismiss_keys(key for key in list_urgent_keys(session) if key[0] in exam_ids)
        values = {
            "entries": build_entries(session, exams),
            "has_active_model": any(registry.get_active_bundle(session, task) for task in Task),
            "has_open_holds": worklist.has_open_holds(session),
            "has_exams": total > 0 or worklist.has_exams(session),
        }
    context.record_event("search worklist" if text else "view worklist", exams=[exam.id for exam in exams])
    values |= {"query": query, "search_text": text, "max_search_length": _MAX_SEARCH_LENGTH}
    values |= {"groups": _GROUPS, "counts": counts, "total": total, "offset": page.start}
    return context.render_page("worklist.html", last_page=last_page, max_count=max_count, **values)


@router.post("/search")
def run_search(context: UserContext, text: _SearchText = "") -> Response:
    """Reset all filters, so that none can hide the patient."""
    if not (text := "".join(character if character.isprintable() else " " for character in text).strip()):
        return context.build_redirect("/")
    query = WorklistQuery(search=secrets.token_hex(4), review="any", order="newest")
    # Back and Forward return to previous searches.
    context.session_data.setdefault("searches", LRUCache(_MAX_STORED_SEARCHES))[query.search] = text
    return context.build_redirect(query.build_url())
