"""A destination's responses use bounded memory, and a missing commitment causes a bounded number of sends."""

import time
from contextlib import suppress
from itertools import repeat

import pytest
from pydicom import Dataset
from pynetdicom import evt

from ophtha_daemon.delivery import dimse
from ophtha_daemon.dicom import client, query
from ophtha_daemon.store.rejections import MAX_REJECTIONS
from tests.delivery.test_commitment import CommittingPacs
from tests.delivery.test_dicomweb import JSON, WebPacs
from tests.support.harness import build_peer
from tests.support.mock_peers import (
    MinimalArchive,
    deliver_batches,
    enqueue_reports,
    list_errors,
    list_states,
    run_listener,
)
from tests.support.servers import wait_until


def test_endless_store_response_is_aborted(make_harness, mock_pacs):
    sent_counts = []

    def send_fragments(event):
        fragment = b"\x01" + bytes(2**16)  # A command fragment that is not the last.
        item = (len(fragment) + 1).to_bytes(4) + bytes([event.context.context_id]) + fragment
        with suppress(OSError, AttributeError):  # pynetdicom discards the socket when it closes.
            while len(sent_counts) < 1024:
                event.assoc.dul.socket.socket.sendall(b"\x04\x00" + len(item).to_bytes(4) + item)
                sent_counts.append(len(item))
        return 0

    mock_pacs.bind_handler(evt.EVT_C_STORE, send_fragments)
    harness = make_harness(peers=[build_peer(mock_pacs)], delivery={"timeout_seconds": 5})
    enqueue_reports(harness, kinds=["SR"])
    deliver_batches(harness)
    assert list_errors(harness) == ["no answer to the C-STORE"] and sum(sent_counts) < 2**24


def test_endless_find_responses_are_queued_and_collected_within_limits(
    make_harness, start_server, monkeypatch
):
    server, match = start_server(MinimalArchive()), Dataset()
    match.StudyInstanceUID = "2.25.1"
    server.bind_handler(evt.EVT_C_FIND, lambda _: repeat((0xFF00, match), 300))
    home = make_harness(peers=[build_peer(server)]).home
    with query.open_archive(home.settings, home.directory, home.settings.peers[0]) as archive:
        responses = archive.association.send_c_find(match, query.FIND)
        messages = archive.association.dimse.msg_queue
        wait_until(lambda: messages.qsize() >= 16)
        time.sleep(0.2)
        assert messages.qsize() < 20 and len(list(responses)) == 301
    monkeypatch.setattr(query, "_MAX_FIND_BYTES", 10_000)
    with (
        pytest.raises(client.PeerUnavailableError, match="C-FIND responses exceed"),
        query.open_archive(home.settings, home.directory, home.settings.peers[0]) as archive,
    ):
        archive.find_matches("STUDY", StudyInstanceUID="")


def test_oversized_http_response_is_an_error(make_harness, start_server):
    server = start_server(WebPacs())
    server.get_store_response = lambda _: (200, JSON, bytes(2**23))
    harness = make_harness(dicomweb=[{"name": "web", "url": server.url}])
    enqueue_reports(harness, kinds=["SR"])
    deliver_batches(harness)
    assert list_errors(harness) == ["its response exceeds 4 MB; check url"]


def test_sends_stop_without_a_commitment_and_a_late_result_counts(make_harness, start_server, monkeypatch):
    monkeypatch.setattr(dimse, "_RESULT_TIMEOUT_SECONDS", 0)
    archive, delivery = (
        start_server(CommittingPacs()),
        {"commitment_seconds": 1e-6, "longest_backoff_seconds": 1e-12},
    )
    harness = make_harness(peers=[build_peer(archive) | {"commitment": True}], delivery=delivery)
    enqueue_reports(harness, kinds=["SR"])
    for _ in range(MAX_REJECTIONS + 3):
        deliver_batches(harness)
    assert len(archive.received) == MAX_REJECTIONS + 1
    output = harness.run_command("status")
    assert "no storage commitment result in time" in output and "no longer retried: 1" in output
    with run_listener(harness):
        assert archive.send_result_to_listener(harness)
    assert list_states(harness) == ["delivered"]
