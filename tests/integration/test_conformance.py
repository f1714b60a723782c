"""Check docs/conformance.md against network traffic, and the examples of docs/pacs.md."""

import datetime
import re
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
from pydicom.uid import UID
from pynetdicom import build_context, evt

from ophtha_daemon.core import settings
from ophtha_daemon.delivery import sender
from ophtha_daemon.dicom import query, storage_scp
from ophtha_daemon.dicom.client import DEFAULT_SYNTAXES
from ophtha_daemon.dicom.image_type import ANALYSED_CLASSES
from ophtha_daemon.dicom.pixels import DECODABLE_SYNTAXES
from ophtha_daemon.intake import listener
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.watch import patient_lookup
from tests.support.harness import build_peer
from tests.support.mock_peers import (
    SOURCE,
    MinimalArchive,
    deliver_batches,
    enqueue_reports,
    request_association,
    run_listener,
)

DOCS = Path(__file__).parents[2] / "docs"
STATEMENT, GUIDE = ((DOCS / name).read_text() for name in ("conformance.md", "pacs.md"))


def parse_table(heading):
    """Return the body rows of the tables under `heading`."""
    section = re.search(rf"^#+ {heading}\n(.*?)^#", STATEMENT, re.M | re.S)[1]
    bodies = re.findall(r"\|---.*\n((?:\|.*\n)+)", section)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for body in bodies for line in body.splitlines()]


def list_uids(heading):
    rows = parse_table(heading)
    assert [row[0] for row in rows] == [UID(row[1]).name for row in rows]
    return [row[1] for row in rows]


def record_requests(pacs):
    requests = []
    pacs.bind_handler(evt.EVT_REQUESTED, lambda event: requests.append(event.assoc.requestor))
    return requests


def list_proposed_contexts(requestor):
    return [(context.abstract_syntax, *context.transfer_syntax) for context in requestor.requested_contexts]


def test_proposed_contexts_match_conformance_statement(make_harness, start_server):
    pacs = start_server(MinimalArchive())
    requests, harness = record_requests(pacs), make_harness(peers=[build_peer(pacs) | {"commitment": True}])
    enqueue_reports(harness)
    deliver_batches(harness)
    with suppress(OphthaError):
        harness.run_command("fetch", "--since", datetime.date.today())
    store_contexts, fetch_contexts = map(list_proposed_contexts, requests)
    _, commitment, _, *retrieval = list_uids("Services")
    assert store_contexts == [
        (sop_class, *DEFAULT_SYNTAXES) for sop_class in (*list_uids("Storage SCU"), commitment)
    ]
    syntaxes = [row[1] for row in parse_table("Transfer syntaxes") if row[2] == "yes"]
    classes = list_uids("Classes that are analysed")
    assert set(fetch_contexts) == {(sop_class, *DEFAULT_SYNTAXES) for sop_class in retrieval} | {
        (sop_class, syntax) for sop_class in classes for syntax in syntaxes
    }
    assert set(requests[1].role_selection) == set(classes) == ANALYSED_CLASSES
    query_keys = [
        [identifier.QueryRetrieveLevel]
        + [
            {key.keyword for key in identifier if key.is_empty == is_return} - {"QueryRetrieveLevel"}
            for is_return in (False, True)
        ]
        for identifier in pacs.queries[-3:]
    ]
    assert query_keys == [
        [row[0], *(set(cell.split(", ")) for cell in row[1:])]
        for row in parse_table("Query and retrieve SCU")
    ]
    assert f"up to {sender._BATCH_SIZE} objects" in STATEMENT
    assert f"up to {query._UID_BATCH_SIZE} SOP Instance UIDs" in STATEMENT


def test_patient_lookup_matches_conformance_statement(make_harness, start_server):
    pacs = start_server(MinimalArchive())
    requests, harness = record_requests(pacs), make_harness(peers=[build_peer(pacs)])
    patient_lookup.find_records(harness.home, "12345", datetime.date(2026, 1, 5))
    _, _, worklist_class, study_class, *_ = list_uids("Services")
    assert set(list_proposed_contexts(requests[0])) == {
        (sop_class, *DEFAULT_SYNTAXES) for sop_class in (worklist_class, study_class)
    }
    section = STATEMENT.partition("### Patient lookup")[2].partition("\n#")[0]
    identifiers = pacs.queries[-1], patient_lookup._build_query(worklist_class, "12345")
    keywords = {element.keyword for identifier in identifiers for element in identifier.iterall()}
    assert set(re.findall(r"`(\w+)`", section)) == keywords - {"QueryRetrieveLevel"}


def test_accepted_contexts_match_conformance_statement(make_harness):
    harness, syntaxes = make_harness(sources=[SOURCE]), list_uids("Transfer syntaxes")
    classes = sorted(listener.STORAGE_CLASSES)
    choices = [build_context(classes[0], syntaxes[start:][::-1]) for start in range(len(syntaxes))]
    others = [
        build_context(sop_class)
        for sop_class in ("2.25.1", "1.2.840.10008.5.1.4.1.1.6", *list_uids("Services"))
    ]
    accepted = []
    with run_listener(harness):
        for contexts in (
            choices,
            others,
            *([build_context(sop_class) for sop_class in half] for half in (classes[::2], classes[1::2])),
        ):
            association = request_association(harness.port, contexts)
            accepted.append(association.accepted_contexts)
            association.release()
    assert [context.transfer_syntax[0] for context in accepted[0]] == syntaxes == list(DECODABLE_SYNTAXES)
    assert [context.abstract_syntax for context in accepted[1]] == [
        row[1] for row in parse_table("Services") if "SCP" in row[2]
    ]
    assert (
        {context.abstract_syntax for context in accepted[2] + accepted[3]} == set(classes) > ANALYSED_CLASSES
    )
    properties, acceptor = dict(parse_table("Associations")), association.acceptor
    assert properties["Application context"] == acceptor.primitive.application_context_name
    assert properties["Implementation class UID"] == acceptor.implementation_class_uid
    assert properties["Largest PDU received"] == str(acceptor.maximum_length)
    assert properties["Associations accepted at once"] == str(harness.home.settings.listener.max_associations)
    assert acceptor.implementation_version_name.startswith("OPHTHA_")


def test_statuses_and_rejections_match_conformance_statement():
    statuses = [int(row[0], 16) for row in parse_table("Statuses")]
    assert statuses == [storage_scp.SUCCESS, storage_scp.OUT_OF_RESOURCES, storage_scp.CANNOT_UNDERSTAND]
    rejections = [tuple(map(int, row[1].split(","))) for row in parse_table("Associations")[-4:-1]]
    assert rejections == [listener._CALLED_UNKNOWN, listener._CALLING_UNKNOWN, listener._TRANSIENT_REJECTION]


@pytest.mark.parametrize(
    "example", re.findall(r"```toml\n(.*?)```", GUIDE, re.S), ids=lambda text: text.split()[0]
)
def test_pacs_guide_example_is_valid(example):
    assert settings.parse_settings(tomllib.loads(example)).destinations
