"""The state of the queue, roles, destinations and models, in the format of `ophtha status --json`."""

import shlex
from collections.abc import Iterator
from typing import Any

from ophtha_daemon.core.settings import Settings
from ophtha_daemon.models.findings import Task
from ophtha_daemon.monitoring import watch_status
from ophtha_daemon.store import heartbeats, model_loads, record_orders, registry, statistics
from ophtha_daemon.store.database import Session

Json = dict[str, Any]


def get_status(session: Session, settings: Settings) -> Json:
    models = {task: registry.get_active_bundle(session, task) for task in Task}
    return {
        "queue": statistics.count_queue_states(session, set(Task) - model_loads.list_serving_tasks(session)),
        "roles": heartbeats.count_running_roles(session),
        "peers": list(_iter_peers(session, settings)),
        "watch": watch_status.describe_directories(session, settings),
        "unsent_images": watch_status.describe_unsent_images(session),
        "models": {task: bundle and str(bundle) for task, bundle in models.items()},
        "demonstration": settings.site.demonstration,
    }


def format_rename_command(old_name: str) -> str:
    return f"`ophtha resend --from {shlex.quote(old_name)} --to NAME`"


def _iter_peers(session: Session, settings: Settings) -> Iterator[Json]:
    """Yield the configured destinations, and removed ones that have pending deliveries."""
    addresses = {peer.ae_title: f"{peer.host}:{peer.port}" for peer in settings.peers}
    addresses |= {web.name: web.url for web in settings.dicomweb}
    addresses |= {record.name: record.address for record in settings.record_destinations}
    records = settings.record_destination_names
    withheld = dict.fromkeys(records, records and record_orders.describe_withheld_results(session))
    for name, pending in statistics.summarise_outbox(session, addresses).items():
        contact = statistics.get_last_contact(session, name)
        if name not in addresses:
            error = f"no longer in the settings; if renamed, run {format_rename_command(name)}"
        elif contact and contact.error and pending.total_count:
            error = contact.error
        else:
            error = statistics.get_latest_delivery_error(session, name)
        yield {
            "ae_title": name,
            "address": addresses.get(name),
            "undelivered": pending.total_count,
            "last_tried": contact and contact.tried_at.astimezone().isoformat(timespec="seconds"),
            "error": error or withheld.get(name),
            "stopped": pending.stopped_count,
        }
