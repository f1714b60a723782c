"""The name of a removed account identifies the author of its reviews and sign-offs."""

import pytest

from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.store import accounts
from ophtha_daemon.store.database import get_current_time
from ophtha_daemon.store.tables import Review, Role
from tests.console.clients import PASSWORD
from tests.console.test_access import run_users_command
from tests.support.harness import make_noise
from tests.support.records import add_exams
from tests.support.signing import sign_exam


def test_name_of_an_author_is_reused_only_for_the_same_person(harness):
    for _ in range(2):  # The name has authored nothing yet.
        run_users_command(harness, "add", "reader", stdin=PASSWORD)
        run_users_command(harness, "remove", "reader")
    (exam_id,) = add_exams(harness, 1)
    with harness.home.database.begin_write() as session:
        review = Review(exam_id=exam_id, eye_key="R", outcome=Outcome.NONE, author="reader", note="")
        review.image_ids, review.marked_frames, review.created_at = [], [], get_current_time(session)
        review.is_blind = review.is_sampled = review.is_current = True
        session.add(review)
    with pytest.raises(OphthaError, match="--same-person"):
        run_users_command(harness, "add", "Reader", stdin=PASSWORD)
    with harness.home.database.begin_write() as session:
        assert accounts.save_directory_account(session, "id", "reader", Role.REVIEWER, "").name == "reader-2"
    assert "can now sign in" in run_users_command(harness, "add", "reader", "--same-person", stdin=PASSWORD)


def test_name_of_a_signer_is_refused(harness, bundles):
    harness.receive_images(Study("P1").build_photograph(make_noise(), "R"))
    harness.activate_bundles(bundles["glaucoma"]).run_until_idle()
    sign_exam(harness, account="signer", R="none")
    with pytest.raises(OphthaError, match="--same-person"):
        run_users_command(harness, "add", "signer", stdin=PASSWORD)
