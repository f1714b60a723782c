"""A restored home lacks the messages sent since its backup, and must not overwrite them."""

import pytest

from tests.integration.test_health_record import list_orders, process_and_send, reassign_study
from tests.support.harness import DaemonHarness
from tests.support.measured_visits import analyse_in_turn, build_visit, inject_measurements
from tests.support.mock_peers import list_states
from tests.support.record_peers import Hl7Receiver, get_field, get_observations
from tests.support.signing import sign_exam


@pytest.fixture
def receiver(start_server):
    return start_server(Hl7Receiver())


@pytest.fixture
def site(make_harness, bundles, receiver, monkeypatch):
    inject_measurements(monkeypatch)
    return make_harness(hl7=[receiver.settings]).activate_bundles(bundles["glaucoma"])


@pytest.fixture
def restore_site(receiver, tmp_path):
    """A function that restores `tmp_path / "backup"` into a new home."""

    def create_harness(**sections):
        restored = DaemonHarness(tmp_path / "restored", hl7=[receiver.settings], **sections)
        restored.run_command("restore", tmp_path / "backup")
        return restored

    return create_harness


def sign_and_send(harness, **outcomes):
    sign_exam(harness, **outcomes)
    process_and_send(harness)


def test_model_result_does_not_replace_a_final_one_but_a_new_signature_does(
    site, restore_site, receiver, database, tmp_path
):
    process_and_send(site, build_visit(2026, 0.6))
    site.run_command("backup", tmp_path / "backup")
    sign_and_send(site, R="early")
    restored = restore_site(database=database)
    process_and_send(restored, build_visit(2026, 0.8, "L"))
    assert list_orders(receiver) == ["1P", "1F", "2P"]
    sign_and_send(restored, R="early", L="none")
    assert list_orders(receiver)[3:] == ["1F", "2X"]


def test_pending_result_starts_a_new_order_with_its_original_time(site, restore_site, receiver, tmp_path):
    analyse_in_turn(site, image := build_visit(2026, 0.6))
    site.run_command("backup", tmp_path / "backup")
    sign_and_send(site, R="early")
    process_and_send(restored := restore_site())
    assert list_orders(receiver) == ["1P", "1F", "2P"]
    original, _, repeated = receiver.messages
    assert get_field(repeated, "OBR", 22) == get_field(original, "OBR", 22)
    assert get_observations(repeated) == get_observations(original)
    reassign_study(restored, image, "P2")
    process_and_send(restored)
    assert list_orders(receiver)[3:] == ["1X", "2X", "3P"] and "pending" not in list_states(restored)


@pytest.mark.parametrize("is_rendered", [False, True])
def test_pending_signature_does_not_replace_its_amendment(
    site, restore_site, receiver, tmp_path, is_rendered
):
    process_and_send(site, build_visit(2026, 0.6))
    sign_exam(site, R="none")
    if is_rendered:
        site.run_until_idle()
    site.run_command("backup", tmp_path / "backup")
    process_and_send(site)
    sign_and_send(site, R="advanced")
    process_and_send(restored := restore_site())
    assert list_orders(receiver) == ["1P", "1F", "1C", "2F"]
    assert get_field(receiver.messages[3], "OBR", 22) == get_field(receiver.messages[1], "OBR", 22)
    for outcome in ("early", "advanced"):
        sign_and_send(restored, R=outcome)
    assert [order[0] for order in list_orders(receiver)[4:]] == ["1", "2", "1", "2"]


def test_exam_received_after_the_backup_starts_a_new_order(site, restore_site, receiver, tmp_path):
    site.run_command("backup", tmp_path / "backup")
    process_and_send(site, image := build_visit(2026, 0.6))
    sign_and_send(site, R="early")
    process_and_send(restore_site(), image)
    assert list_orders(receiver) == ["1P", "1F", "2P"]
