"""Application of the current routes to stored instances."""

from operator import attrgetter

from ophtha_daemon.dicom.header import try_read_header
from ophtha_daemon.intake.classification import apply_routing, classify_file, create_instance
from ophtha_daemon.intake.grouping import assign_to_exam
from ophtha_daemon.intake.routing import Routing, get_unusable_reason, route_object
from ophtha_daemon.store import exams, instances, outbox, removals
from ophtha_daemon.store.database import Session, acquire_lock
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.missing_objects import reopen_affected_exams
from ophtha_daemon.store.removal_tables import Removal
from ophtha_daemon.store.tables import Instance, InstanceState

_get_routed_fields = attrgetter("modality", "eye", "region")
_get_unread_fields = attrgetter("unread_cause", "unread_modality")


def route_stored_instances(
    home: Home, selection: exams.Selection, state: InstanceState
) -> tuple[int, list[Removal]]:
    """Reroute the selected instances in `state`. Each may join or leave an exam, or change eye or region.

    Return the count of those that are now skipped, and the objects that must be removed from a destination.
    """
    with home.database.begin_read() as session:
        rows = exams.iter_selected_instances(session, selection, state)
        changes = {row.id: routing for row in rows if (routing := _get_changed_routing(session, home, row))}
    skipped_count = 0
    outdated: list[Removal] = []
    for instance_id, routing in changes.items():  # Short transactions do not block the listener.
        with home.database.begin_write() as session:
            acquire_lock(session, "intake")
            for instance in exams.iter_selected_instances(session, selection, state, instance_id):
                exam_id, last_removal_id = instance.exam_id, removals.get_last_id(session)
                _move_instance(session, home, instance, routing)
                if exam_id and instance.exam_id != exam_id:  # Skipped, or moved to the other task.
                    skipped_count += not routing.modality
                    outbox.withdraw_reports(session, [exam_id])
                outdated += removals.list_removals_after(session, last_removal_id)
    return skipped_count, outdated


def _get_changed_routing(session: Session, home: Home, instance: Instance) -> Routing | None:
    """Return None if the routing is unchanged. File damage or a lower limit removes nothing from an exam."""
    if not (header := try_read_header(home.spool.get_path(instance.file or ""))):
        return None
    routing = route_object(header, home.settings, instance.calling_ae)
    if instance.state is InstanceState.IN_EXAM and not routing.modality:
        if get_unusable_reason(header, home.settings.limits):
            return None
        # As at receipt, a route may match the sender of the version that this one superseded.
        versions = instances.list_versions(session, instance.sop_instance_uid)
        senders = [row.calling_ae for row in versions if row.state is InstanceState.SUPERSEDED]
        others = (route_object(header, home.settings, sender) for sender in senders)
        routing = next((other for other in others if other.modality), routing)
    if instance.state is InstanceState.SKIPPED and not routing.modality:
        # The routes also determine whether an unusable object could be evidence.
        current = create_instance(instance.calling_ae, instance.sop_instance_uid)
        classify_file(current, header.path, home.settings)
        return None if _get_unread_fields(current) == _get_unread_fields(instance) else routing
    return None if _get_routed_fields(routing) == _get_routed_fields(instance) else routing


def _move_instance(session: Session, home: Home, instance: Instance, routing: Routing) -> None:
    was_unread = instance.unread_cause
    if instance.state is InstanceState.IN_EXAM:
        exams.mark_superseded(session, instance, routing.reason)
        instances.delete_features(session, instance)
    if not routing.modality:
        if instance.state is InstanceState.SKIPPED and instance.file:
            classify_file(instance, home.spool.get_path(instance.file), home.settings)
        else:
            apply_routing(instance, routing)
        instance.state = InstanceState.SKIPPED
    elif not instances.find_active_version(session, instance):
        apply_routing(instance, routing)
        assign_to_exam(session, instance)
    if was_unread or instance.unread_cause:
        reopen_affected_exams(session, instance)
