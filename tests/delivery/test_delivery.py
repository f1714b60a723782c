import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from pydicom import dcmread, uid
from pynetdicom import evt
from pynetdicom.pdu import A_RELEASE_RQ
from sqlalchemy import func, select

from ophtha_daemon.delivery.sender import DestinationWorker, Sender
from ophtha_daemon.delivery.sop_classes import list_predecessors
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.demo.pacs import LOOPBACK, find_free_port, is_listening
from ophtha_daemon.dicom.network import VERIFICATION
from ophtha_daemon.store import audit, outbox
from ophtha_daemon.store.tables import Event
from tests.conftest import find_system_tool
from tests.reports.validators import assert_valid_objects
from tests.support.harness import build_peer, make_photograph
from tests.support.mock_peers import (
    SOP_CLASS_BY_MODALITY,
    MockPacs,
    RawServer,
    deliver_batches,
    enqueue_reports,
    list_deliveries,
    list_errors,
    list_states,
    list_uids,
    make_due,
    read_pdu,
    run_in_thread,
    send_slowly,
)
from tests.support.servers import wait_until

SHORT_TIMEOUT = {"timeout_seconds": 0.7}


class RecordingStopEvent(threading.Event):
    """A stop event that records each delay instead of waiting, and is set after `count` delays."""

    def __init__(self, count):
        super().__init__()
        self.delays, self._count = [], count

    def wait(self, seconds=None):
        self.delays += [seconds] * (seconds >= 1)
        if len(self.delays) == self._count:
            self.set()


def test_reports_arrive_once_and_are_audited(make_harness, database, mock_pacs):
    harness = make_harness(database=database, peers=[build_peer(mock_pacs)])
    posted = enqueue_reports(harness)
    assert deliver_batches(harness) + deliver_batches(harness) == [True, False]
    assert list_uids(mock_pacs.received) == list_uids(posted)
    assert list_states(harness) == ["delivered"] * 3
    with harness.home.database.begin_write() as session:
        outbox.mark_delivered(session, list_deliveries(harness)[0])  # Simulates a second sender.
        assert session.scalar(select(func.count()).where(Event.action == audit.DELIVER)) == 3


def test_outbox_notification_ends_wait_and_is_not_lost(make_harness):
    harness, stop = make_harness(), threading.Event()
    notifier = outbox.create_notifier(harness.home.spool)
    enqueue_reports(harness)
    notifier.wait_for_work(stop, timeout_seconds=3600)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(notifier.wait_for_work, stop, timeout_seconds=3600)
        try:
            assert not wait([waiting], 0.05).done
            enqueue_reports(harness)
            waiting.result(30)
        finally:
            stop.set()


def test_dcmtk_receives_implicit_vr_with_unicode_names(loopback_only, make_harness, tmp_path):
    port, directory = find_free_port(), tmp_path / "received"
    directory.mkdir()
    harness = make_harness(peers=[{"ae_title": "PACS", "host": LOOPBACK, "port": port}])
    posted = enqueue_reports(harness)
    with subprocess.Popen([find_system_tool("storescp"), "+xi", "-od", directory, str(port)]) as server:
        try:
            wait_until(lambda: is_listening(port))
            deliver_batches(harness)
        finally:
            server.kill()
    received = [dcmread(path) for path in directory.iterdir()]
    assert set(list_uids(received)) == set(list_uids(posted))
    assert {(dataset.file_meta.TransferSyntaxUID, str(dataset.PatientName)) for dataset in received} == {
        (uid.ImplicitVRLittleEndian, "Müller^山田")
    }


@pytest.mark.parametrize(
    ("status", "state"),
    [
        (0xB000, "delivered"),
        (0xB007, "delivered"),
        (0x0111, "delivered"),
        (0xA700, "pending"),
        (0xC000, "pending"),
        (0xFF00, "pending"),
    ],
)
def test_only_success_a_warning_or_a_duplicate_counts_as_delivered(make_harness, mock_pacs, status, state):
    harness = make_harness(peers=[build_peer(mock_pacs)])
    enqueue_reports(harness, kinds=["SR"])
    mock_pacs.get_status = lambda _: status
    deliver_batches(harness)
    assert list_states(harness) == [state]
    assert (f"0x{status:04X}" in list_errors(harness)[0]) == (state == "pending")


def test_rejected_report_is_resent_unchanged(make_harness, mock_pacs):
    harness = make_harness(peers=[build_peer(mock_pacs)])
    posted = enqueue_reports(harness, kinds=["SR"])
    mock_pacs.get_status = lambda _: 0xA700 if len(mock_pacs.store_requests) < 9 else 0
    for _ in range(9):
        make_due(harness)
        deliver_batches(harness)
    assert set(list_uids(mock_pacs.store_requests)) == set(list_uids(posted))
    assert (list_states(harness), list_errors(harness)) == (["delivered"], [""])


def test_revisions_arrive_in_order_and_rejected_pdf_blocks_no_sr(make_harness, database, mock_pacs):
    harness = make_harness(database=database, peers=[build_peer(mock_pacs)])
    enqueue_reports(harness, kinds=["SR", "DOC"])
    enqueue_reports(harness, kinds=["SR", "DOC"], priority=1)
    mock_pacs.get_status = lambda _: 0xA700
    deliver_batches(harness)
    assert {dataset.InstanceNumber for dataset in mock_pacs.store_requests} == {1}
    for mock_pacs.get_status in (lambda dataset: 0xA700 * (dataset.Modality == "DOC"), lambda _: 0):
        make_due(harness)
        deliver_batches(harness)
    order = [(dataset.Modality, dataset.InstanceNumber) for dataset in mock_pacs.received]
    assert order == [("SR", 1), ("SR", 2), ("DOC", 1), ("DOC", 2)]


def test_urgent_report_is_sent_first_within_an_association(make_harness, mock_pacs):
    harness = make_harness(peers=[build_peer(mock_pacs)])
    enqueue_reports(harness, "routine")

    def get_status(_):
        if len(mock_pacs.store_requests) == 1:
            enqueue_reports(harness, "urgent", ["SR"], priority=1)
        return 0

    mock_pacs.get_status = get_status
    deliver_batches(harness)
    assert [dataset.PatientID for dataset in mock_pacs.received] == [
        "routine",
        "urgent",
        "routine",
        "routine",
    ]


def test_a_report_withdrawn_during_an_association_is_not_sent(make_harness, mock_pacs):
    harness = make_harness(peers=[build_peer(mock_pacs)])
    enqueue_reports(harness)

    def get_status(_):
        with harness.home.database.begin_write() as session:
            outbox.withdraw_reports(session, [list_deliveries(harness)[0].exam_id])
        return 0

    mock_pacs.get_status = get_status
    deliver_batches(harness)
    assert list_states(harness) == ["delivered", "withdrawn", "withdrawn"]


def test_closed_and_hung_destinations_block_no_other(make_harness, start_server, mock_pacs):
    frozen = start_server(MockPacs("FROZEN"))
    frozen.get_status = frozen.wait_until_unblocked
    closed = {"ae_title": "CLOSED", "host": LOOPBACK, "port": find_free_port()}
    harness = make_harness(
        peers=[closed, build_peer(frozen), build_peer(mock_pacs)], delivery={"longest_backoff_seconds": 0.2}
    )
    posted = enqueue_reports(harness)
    with run_in_thread(Sender(harness.home)):
        wait_until(
            lambda: len(mock_pacs.received) == 3 and frozen.store_requests and any(list_errors(harness)), 20
        )
        assert len(frozen.store_requests) == 1
        assert "connection refused" in "".join(list_errors(harness))
        frozen.get_status = lambda _: 0
        frozen.unblock.set()
        revived = start_server(MockPacs("CLOSED", closed["port"]))
        wait_until(lambda: set(list_states(harness)) == {"delivered"})
    assert set(list_uids(revived.received)) == set(list_uids(frozen.received)) == set(list_uids(posted))


def test_hung_peer_causes_one_timeout_per_connection_with_backoff(make_harness, mock_pacs):
    harness = make_harness(
        peers=[build_peer(mock_pacs)], delivery=SHORT_TIMEOUT | {"longest_backoff_seconds": 3}
    )
    for patient in "ABCD":
        enqueue_reports(harness, patient)
    mock_pacs.get_status, stop = mock_pacs.wait_until_unblocked, RecordingStopEvent(3)
    DestinationWorker(harness.home, harness.home.settings.peers[0]).run(stop)
    assert (stop.delays, len(mock_pacs.store_requests)) == ([1, 2, 3], 3)
    assert set(list_states(harness)) == {"pending"}
    assert list_errors(harness).count("no answer to the C-STORE") == 3


def test_objects_that_cause_aborts_do_not_starve_others(make_harness, mock_pacs):
    harness = make_harness(peers=[build_peer(mock_pacs)])
    for patient in "AB":
        enqueue_reports(harness, patient, ["DOC"])
    enqueue_reports(harness, "C", ["SR"])
    mock_pacs.bind_handler(
        evt.EVT_C_STORE, lambda event: event.assoc.abort() if event.dataset.Modality == "DOC" else 0
    )
    worker = DestinationWorker(harness.home, harness.home.settings.peers[0])
    for _ in range(3):
        make_due(harness)
        worker.deliver_batch()
    assert list_states(harness) == ["pending", "pending", "delivered"]


def get_acceptance_pdu(connection, mock):
    """Return the A-ASSOCIATE-AC PDU that the mock PACS sends for the request on `connection`."""
    with socket.create_connection((LOOPBACK, mock.port)) as real:
        real.sendall(read_pdu(connection))
        return read_pdu(real)


STALLS = {
    "sends nothing": lambda *_: None,
    "closes the connection": lambda connection, _: connection.shutdown(socket.SHUT_RDWR),
    "sends HTTP": lambda connection, _: connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n"),
    "stops in mid-acceptance": lambda connection, mock: connection.sendall(
        get_acceptance_pdu(connection, mock)[:40]
    ),
    "trickles its acceptance": lambda connection, mock: send_slowly(
        connection, get_acceptance_pdu(connection, mock), 0.1
    ),
    "accepts and never reads": lambda connection, mock: connection.sendall(
        get_acceptance_pdu(connection, mock)
    ),
    "stops in mid-response": lambda connection, mock: connection.sendall(
        get_acceptance_pdu(connection, mock) + b"\4\0\0\0\1\0half"
    ),
}


@pytest.mark.parametrize("name", STALLS)
def test_stalled_peer_times_out_and_report_stays_pending(make_harness, start_server, mock_pacs, name):
    server = start_server(RawServer(lambda connection: STALLS[name](connection, mock_pacs)))
    harness = make_harness(peers=[build_peer(server)], delivery=SHORT_TIMEOUT)
    enqueue_reports(harness, kinds=["DOC"], size=8 * 2**20 if "reads" in name else 100)
    attempt = threading.Thread(target=deliver_batches, args=(harness,), daemon=True)
    attempt.start()
    attempt.join(30)
    assert not attempt.is_alive()
    assert list_states(harness) == ["pending"]
    assert list_errors(harness)[0].startswith("no answer")
    assert not [
        thread for thread in threading.enumerate() if getattr(getattr(thread, "assoc", 0), "is_requestor", 0)
    ]


def test_missing_release_response_still_counts_as_delivered(make_harness, mock_pacs):
    harness = make_harness(peers=[build_peer(mock_pacs)], delivery={"timeout_seconds": 1})
    enqueue_reports(harness, kinds=["SR"])
    mock_pacs.bind_handler(
        evt.EVT_PDU_RECV,
        lambda event: isinstance(event.pdu, A_RELEASE_RQ) and mock_pacs.wait_until_unblocked(),
    )
    with ThreadPoolExecutor() as pool:
        assert pool.submit(deliver_batches, harness).result(20) == [True]
    assert list_states(harness) == ["delivered"]


def test_association_rejection_includes_hint(make_harness, mock_pacs):
    harness = make_harness(peers=[build_peer(mock_pacs, "WRONG")])
    mock_pacs._entity.require_called_aet = True
    enqueue_reports(harness, kinds=["SR"])
    deliver_batches(harness)
    assert (
        "rejects the association (called ae title not recognised); check its AE title"
        in list_errors(harness)[0]
    )


def test_unsupported_sop_classes_fail_immediately_with_their_names(make_harness, start_server):
    pacs = start_server(MockPacs(classes=[VERIFICATION]))
    harness = make_harness(peers=[build_peer(pacs)], delivery={"timeout_seconds": 600})
    enqueue_reports(harness)
    deliver_batches(harness)
    assert list_errors(harness) == [
        "it does not accept Comprehensive 3D SR Storage, nor any other SR class",
        "it does not accept Key Object Selection Document Storage",
        "it does not accept Encapsulated PDF Storage",
    ]


def test_sr_class_is_per_peer_with_the_same_uids(make_harness, start_server, mock_pacs):
    configured, old = (
        start_server(MockPacs("CHOSEN")),
        start_server(MockPacs("OLD", classes=[uid.EnhancedSRStorage])),
    )
    restrictive = start_server(MockPacs("FUSSY"))
    restrictive.get_status = lambda report: 0xA900 * (SOP_CLASS_BY_MODALITY["SR"] == report.SOPClassUID)
    harness = make_harness(
        peers=[
            build_peer(mock_pacs),
            build_peer(configured) | {"sr_class": "enhanced"},
            build_peer(old),
            build_peer(restrictive),
        ]
    )
    posted = enqueue_reports(harness, kinds=["SR"]) + enqueue_reports(harness, kinds=["SR"])
    deliver_batches(harness)
    for pacs, sop_class in {
        mock_pacs: uid.Comprehensive3DSRStorage,
        configured: uid.EnhancedSRStorage,
        old: uid.EnhancedSRStorage,
        restrictive: uid.ComprehensiveSRStorage,
    }.items():
        first, second = pacs.received
        assert list_uids(pacs.received) == list_uids(posted)
        assert (
            first.SOPClassUID == second.SOPClassUID == second.file_meta.MediaStorageSOPClassUID == sop_class
        )
        (cited,) = list_predecessors(second)
        assert (cited.ReferencedSOPClassUID, cited.ReferencedSOPInstanceUID) == (
            sop_class,
            first.SOPInstanceUID,
        )


def test_real_reports_stay_valid_when_a_peer_changes_class_between_revisions(
    make_harness, start_server, bundles, tmp_path
):
    pacs = start_server(MockPacs())
    harness = make_harness(peers=[build_peer(pacs)]).activate_bundles(bundles["glaucoma"])
    study = Study("P1")
    for eye, taken in (("R", uid.EnhancedSRStorage), ("L", uid.ComprehensiveSRStorage)):
        pacs.get_status = lambda dataset, taken=taken: (
            0x0122 * (dataset.Modality == "SR" and taken != dataset.SOPClassUID)
        )
        harness.receive_images(study.build_photograph(make_photograph(eye=eye), eye))
        harness.run_until_idle()
        deliver_batches(harness)
    first, second = reports = [dataset for dataset in pacs.received if dataset.Modality == "SR"]
    assert (second.SOPClassUID, list_uids(reports)) == (
        uid.ComprehensiveSRStorage,
        list_uids(harness.read_reports()),
    )
    assert [dataset.ReferencedSOPClassUID for dataset in list_predecessors(second)] == [first.SOPClassUID]
    for number, report in enumerate(reports):
        report.save_as(tmp_path / f"{number}.dcm", enforce_file_format=True)
    assert_valid_objects(sorted(tmp_path.glob("*.dcm")))


def test_concurrent_senders_deliver_each_report_once(make_harness, database, mock_pacs):
    harness = make_harness(database=database, peers=[build_peer(mock_pacs)])
    posted = [dataset for patient in range(10) for dataset in enqueue_reports(harness, str(patient))]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(deliver_batches, [harness] * 4))
    assert sorted(list_uids(mock_pacs.store_requests)) == sorted(list_uids(posted))
    assert set(list_states(harness)) == {"delivered"}


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize("corrupt_file", [Path.unlink, truncate_file])
def test_lost_file_is_reported_and_cancelled_by_new_revision(make_harness, mock_pacs, corrupt_file):
    harness = make_harness(peers=[build_peer(mock_pacs)])
    enqueue_reports(harness, kinds=["SR"])
    corrupt_file(harness.list_spool_files()[0])
    deliver_batches(harness)
    assert list_errors(harness) == ["its file is lost from the spool; reprocess the study"]
    posted = enqueue_reports(harness, kinds=["SR"])
    make_due(harness)
    deliver_batches(harness)
    assert (list_states(harness), list_uids(mock_pacs.received)) == (
        ["withdrawn", "delivered"],
        list_uids(posted),
    )
