"""Which withdrawn reports get a removal record, and the records of a database from before the table."""

import json

import pytest
from pynetdicom import evt
from sqlalchemy import update

from ophtha_daemon.demo.objects import Study
from ophtha_daemon.demo.pacs import LOOPBACK, find_free_port
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store import backup, outbox, removals
from ophtha_daemon.store.database import migrate_schema
from ophtha_daemon.store.tables import Revision
from tests.delivery.test_dicomweb import JSON, WebPacs, encode_json
from tests.support.harness import build_peer, make_noise
from tests.support.mock_peers import MockPacs, deliver_batches, enqueue_reports, list_errors, list_uids


def list_removals(harness):
    with harness.home.database.begin_read() as session:
        return [(row.destination, row.sop_instance_uid) for row in removals.list_open_removals(session, 99)]


def withdraw_exam(harness):
    with harness.home.database.begin_write() as session:
        session.execute(update(Revision).values(image_ids=[1]))  # The exam does not have this image.
        outbox.withdraw_reports(session, [1])


def test_only_destinations_that_may_have_the_report_are_listed(make_harness, database, start_server):

    peers = {title: start_server(MockPacs(title)) for title in ("STORED", "REJECTED", "NO_RESPONSE")}
    peers["REJECTED"].get_status = lambda _: 0xC000
    peers["NO_RESPONSE"].bind_handler(evt.EVT_C_STORE, lambda event: event.assoc.abort())
    responses = {
        "web-rejected": lambda report: (409, JSON, encode_json(report, 0xC000)),
        "web-unauthorised": lambda _: (401, JSON, b""),
        "web-unconfirmed": lambda _: (200, JSON, b"{}"),
        "web-gateway-timeout": lambda _: (504, JSON, b""),
    }
    urls = {"web-closed": f"http://{LOOPBACK}:{find_free_port()}"}
    for name, get_response in responses.items():
        server = start_server(WebPacs())
        server.get_store_response, urls[name] = get_response, server.url
    closed = {"ae_title": "CLOSED", "host": LOOPBACK, "port": find_free_port()}
    harness = make_harness(
        database=database,
        peers=[*map(build_peer, peers.values()), closed],
        dicomweb=[{"name": name, "url": url} for name, url in urls.items()],
    )
    (uid,) = list_uids(enqueue_reports(harness, kinds=["SR"]))
    deliver_batches(harness)
    for _ in range(2):
        withdraw_exam(harness)
    expected = ["STORED", "NO_RESPONSE", "web-unconfirmed", "web-gateway-timeout"]
    assert list_removals(harness) == [(name, uid) for name in expected]


@pytest.mark.parametrize(("status", "expected_count"), [(0, 1), (0xC000, 0)])
def test_report_withdrawn_during_its_send(make_harness, database, mock_pacs, status, expected_count):
    harness, counts = make_harness(database=database, peers=[build_peer(mock_pacs)]), []
    enqueue_reports(harness)

    def get_status(_):
        withdraw_exam(harness)
        counts.append(len(list_removals(harness)))
        return status

    mock_pacs.get_status = get_status
    deliver_batches(harness)
    assert [*counts, len(list_removals(harness))] == [1, expected_count]


def test_revision_without_the_wrong_image_is_not_listed_and_purge_deletes_records(
    make_harness, mock_pacs, bundles
):
    harness = make_harness(peers=[build_peer(mock_pacs)]).activate_bundles(bundles[Task.GLAUCOMA])
    images = [Study("P1").build_photograph(make_noise(seed)) for seed in range(2)]
    for image in images:
        valid_count = len(mock_pacs.received)
        harness.receive_images(image)
        harness.run_until_idle()
        deliver_batches(harness)
    images[1].ImageLaterality = "L"
    harness.receive_images(images[1])
    output = harness.run_command("exams", "resolve", 1, "--keep", "new")
    expected = list_uids(mock_pacs.received[valid_count:])
    assert expected and [uid for _, uid in list_removals(harness)] == expected
    assert [uid for uid in list_uids(mock_pacs.received) if uid in output] == expected
    harness.run_command("purge", "--patient", "P1")
    assert list_removals(harness) == []


def test_migration_records_withdrawn_reports_and_their_confirmations(harness):
    time = "'2026-01-05 09:00:00.000000'"
    statements = [
        "INSERT INTO exams (id, key, task, patient_id, issuer) VALUES (1, '', 'fk', 'A', '')",
        "INSERT INTO events (created_at, author, action, exam_id, details) VALUES "
        f"({time}, '', 'confirm removal from the PACS', 1, '{json.dumps({'reports': [3]})}')",
    ]
    # Each report has one image: (state, exam ID of the image, delivery attempts).
    reports = [
        ("in_exam", 1, 1),
        *[("set_aside", "NULL", 1)] * 2,
        ("set_aside", "NULL", 0),
        ("held", "NULL", 2),
    ]
    for n, (state, exam_id, attempt_count) in enumerate(reports, 1):
        statements += [
            "INSERT INTO images (id, state, exam_id, reason, sop_instance_uid, size, received_at, "
            "calling_ae, device, sop_class_uid, series_uid, study_uid, subject, patient_id, issuer, "
            "patient_name, birth_date, taken_at) "
            f"VALUES ({n}, '{state}', {exam_id}, '', '', 0, {time}{", ''" * 11})",
            "INSERT INTO revisions (id, exam_id, number, image_ids, is_requested, created_at) "
            f"VALUES ({n}, 1, {n}, '[{n}]', FALSE, {time})",
            "INSERT INTO analyses (id, revision_id, mode, software_version, scores, results, created_at) "
            f"VALUES ({n}, {n}, 'active', '', '[]', '[]', {time})",
            "INSERT INTO report_objects (id, analysis_id, kind, study_uid, series_uid, sop_class_uid, "
            f"sop_instance_uid) VALUES ({n}, {n}, 'SR', '', '', '', '2.25.{n}')",
            "INSERT INTO deliveries (object_id, exam_id, revision, kind, destination, sop_class_uid, "
            "priority, state, attempts, available_at, error) "
            f"VALUES ({n}, 1, {n}, 'SR', 'PACS', '', 1, 'pending', "
            f"{attempt_count}, {time}, 'its file in the spool cannot be read: OSError in read:1')",
        ]
    with harness.home.database.writer.begin() as connection:
        backup.drop_schema(connection)
        migrate_schema(connection, "0002")
        for statement in statements:
            connection.exec_driver_sql(statement)
        migrate_schema(connection)
    assert list_removals(harness) == [("PACS", "2.25.2"), ("PACS", "2.25.5")]
    assert list_errors(harness) == ["its file in the spool cannot be read"] * 5
