"""Resolution of a hold, together with its effect on the comparison of visits."""

from ophtha_daemon.analysis import priors
from ophtha_daemon.intake.holds import Keep, resolve_hold
from ophtha_daemon.store import holds
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.removal_tables import Removal


def resolve_and_compare_visits(session: Session, hold_id: int, keep: Keep) -> list[Removal]:
    """Call `resolve_hold`, and reopen the visits whose comparison lacked an exam of the hold."""
    exam_ids = holds.list_held_exam_ids(session, holds.lock_hold(session, hold_id))
    outdated = resolve_hold(session, hold_id, keep)
    priors.reopen_after_hold(session, exam_ids)
    return outdated
