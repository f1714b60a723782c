"""The HL7 receiver and the FHIR server of a trial, and the check of the messages that they received."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import groupby, pairwise
from typing import NamedTuple

from sqlalchemy import select

from benchmarks.trials.deployment import TrialResult
from ophtha_daemon.core.record_results import OrderStatus
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.record_tables import RecordMessage
from ophtha_daemon.store.tables import Revision
from tests.support.record_peers import Hl7Receiver, MockFhirServer, get_field

_HL7_STATUSES = {
    "P": OrderStatus.PRELIMINARY,
    "F": OrderStatus.FINAL,
    "C": OrderStatus.CORRECTED,
    "X": OrderStatus.CANCELLED,
}


class Message(NamedTuple):
    order_id: str
    status: OrderStatus
    key: str
    """The HL7 control ID, or the `issued` and `conclusion` of the DiagnosticReport. A repeat has the same."""


class HealthRecords:
    def __init__(self) -> None:
        self._hl7, self._fhir = Hl7Receiver(), MockFhirServer()
        self.settings = {"hl7": [self._hl7.settings], "fhir": [self._fhir.settings]}

    def close(self) -> None:
        self._hl7.close()
        self._fhir.close()

    def check_messages(self, session: Session, signed_revisions: Set[tuple[int, int]]) -> TrialResult:
        """Assert that both destinations have one result per revision, signed only for `signed_revisions`."""
        rows = session.scalars(select(RecordMessage).order_by(RecordMessage.object_id)).all()
        results = {row.object_id: row for row in rows if not row.status.is_closed}
        ordered_rows = []
        for revision in session.scalars(select(Revision).order_by(Revision.exam_id, Revision.number)):
            key = revision.exam_id, revision.number
            assert revision.reported_analysis, f"revision {key} has no analysis"
            matches = [results[item.id] for item in revision.reported_analysis.objects if item.id in results]
            assert len(matches) == 1, f"revision {key} has {len(matches)} results"
            assert matches[0].status.is_signed == (key in signed_revisions), (key, matches[0].status)
            ordered_rows += matches
        ordered_rows += [row for row in rows if row.status.is_closed]
        hl7 = [Message(row.order_id, row.status, row.object.sop_instance_uid) for row in ordered_rows]
        fhir = [Message(row.order_id, row.status, _build_fhir_key(row)) for row in ordered_rows]
        resource_ids = {report["id"] for report in self._iter_fhir_reports()}
        order_count = len({row.order_id for row in rows})
        assert len(resource_ids) == order_count, f"{len(resource_ids)} FHIR reports for {order_count} orders"
        return {
            "messages by status": Counter(row.status.value for row in rows),
            "HL7 repeats under the same ID": check_history(hl7, list(self._iter_hl7_messages())),
            "FHIR repeats under the same ID": check_history(fhir, list(self._iter_fhir_messages())),
        }

    def _iter_hl7_messages(self) -> Iterator[Message]:
        for text in self._hl7.messages:
            order_id = get_field(text, "OBR", 3).split("^")[0]
            yield Message(order_id, _HL7_STATUSES[get_field(text, "OBR", 25)], get_field(text, "MSH", 10))

    def _iter_fhir_reports(self) -> Iterator[dict]:
        resources = (entry["resource"] for bundle in self._fhir.bundles for entry in bundle["entry"])
        return (resource for resource in resources if resource["resourceType"] == "DiagnosticReport")

    def _iter_fhir_messages(self) -> Iterator[Message]:
        for report in self._iter_fhir_reports():
            key = f"{report['issued']}\n{report['conclusion']}"
            yield Message(report["identifier"][0]["value"], OrderStatus(report["status"]), key)


def _build_fhir_key(row: RecordMessage) -> str:
    return "\n".join([row.created_at.isoformat(timespec="seconds"), *row.content["text_lines"]])


def check_history(expected: Sequence[Message], received: Sequence[Message]) -> int:
    """Assert that each order received its `expected` messages in sequence. Return the count of repeats.

    A message may be repeated only before the next one of its order.
    """
    expected_orders, received_orders = _group_by_order(expected), _group_by_order(received)
    for order_id in sorted(expected_orders.keys() | received_orders.keys()):
        history = [message for message, _ in groupby(received_orders[order_id])]
        for previous, message in pairwise(history):
            assert message.status.is_signed or not previous.status.is_signed, f"{message} replaced {previous}"
        assert history == expected_orders[order_id], f"expected {expected_orders[order_id]}, got {history}"
    return len(received) - len(expected)


def _group_by_order(messages: Iterable[Message]) -> defaultdict[str, list[Message]]:
    orders = defaultdict(list)
    for message in messages:
        orders[message.order_id].append(message)
    return orders
