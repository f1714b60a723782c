"""`ophtha resend --from --to`."""

import pytest

from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.store.home import Home
from tests.integration.test_health_record import list_orders
from tests.reports.examples import build_glaucoma
from tests.reports.test_signed_reports import add_sign_off
from tests.support.harness import build_peer
from tests.support.mock_peers import MockPacs, deliver_batches, enqueue_reports, list_uids
from tests.support.record_peers import Hl7Receiver, enqueue_result


def rename_in_settings(harness, old_name, new_name):
    path = harness.home.directory / "ophtha.toml"
    path.write_text(path.read_text().replace(f'"{old_name}"', f'"{new_name}"'))
    harness._attach_home(Home(harness.home.directory))


def test_reports_move_to_the_new_title(make_harness, start_server, database):
    pacs = start_server(MockPacs("NEW"))
    harness = make_harness(peers=[build_peer(pacs) | {"ae_title": "OLD"}], database=database)
    reports = enqueue_reports(harness)
    with pytest.raises(OphthaError, match="still in the settings"):
        harness.run_command("resend", "--from", "OLD", "--to", "OLD")
    rename_in_settings(harness, "OLD", "NEW")
    assert "ophtha resend --from OLD --to NAME" in harness.run_json("status")["peers"][1]["error"]
    for old_name, new_name, expected in (
        ("OLD", "X", "not in the"),
        ("X", "NEW", "Nothing"),
        ("X", "", "both"),
    ):
        with pytest.raises(OphthaError, match=expected):
            harness.run_command("resend", "--from", old_name, "--to", new_name)
    assert "queued again: 3" in harness.run_command("resend", "--from", "OLD", "--to", "NEW")
    deliver_batches(harness)
    assert list_uids(pacs.received) == list_uids(reports) and len(harness.run_json("status")["peers"]) == 1


def test_moved_message_does_not_overwrite_a_later_one(make_harness, start_server, database):
    receiver, pacs = start_server(Hl7Receiver()), start_server(MockPacs())
    sections = {"hl7": [receiver.settings | {"name": "old"}], "peers": [build_peer(pacs)]}
    harness, report = make_harness(database=database, **sections), build_glaucoma(Outcome.EARLY)
    for exam_key in ("signed", "unsigned"):
        enqueue_result(harness, report, exam_key)
    rename_in_settings(harness, "old", "new")
    enqueue_result(harness, add_sign_off(report, ["none"]), "signed")
    deliver_batches(harness)
    with pytest.raises(OphthaError, match="need an hl7 or fhir"):
        harness.run_command("resend", "--from", "old", "--to", "PACS")
    harness.run_command("resend", "--from", "old", "--to", "new")
    deliver_batches(harness)
    assert list_orders(receiver) == ["1F", "2P"]
