"""Acknowledgements, failures and TLS of the MLLP transport."""

import ssl

import pytest

from ophtha_daemon.delivery import mllp
from ophtha_daemon.demo.pacs import LOOPBACK
from tests.reports.examples import build_header, build_not_analysed
from tests.support.mock_peers import (
    RawServer,
    build_tls_context,
    build_tls_section,
    deliver_batches,
    list_errors,
    list_states,
    make_due,
    send_slowly,
)
from tests.support.record_peers import (
    Hl7Receiver,
    assert_valid_message,
    build_acknowledgement,
    enqueue_result,
    get_field,
)

QUOTED_NAME = "Phantom"


@pytest.fixture
def exchange_message(make_harness, start_server, monkeypatch):
    """A function that sends one message to `reply(connection, control_id)`. It returns harness and frames."""
    monkeypatch.setattr(mllp, "_NEXT_REPLY_TIMEOUT_SECONDS", 0.2)

    def run_exchange(reply, timeout_seconds=30):
        frames = []

        def serve(connection):
            data = b""
            while not data.endswith(b"\x1c\r"):
                data += connection.recv(4096)
            frames.append(data)
            reply(connection, get_field(data[1:].decode(), "MSH", 10))

        destination = {"host": LOOPBACK, "port": start_server(RawServer(serve)).port}
        harness = make_harness(hl7=[destination], delivery={"timeout_seconds": timeout_seconds})
        enqueue_result(harness, build_not_analysed())
        deliver_batches(harness)
        return harness, frames

    return run_exchange


def reply_with(build_text):
    return lambda connection, control_id: connection.sendall(build_text(control_id).encode("latin-1"))


ACCEPTING_REPLIES = {
    "commit accept": reply_with(lambda uid: build_acknowledgement(uid, "CA")),
    "line feeds": reply_with(lambda uid: build_acknowledgement(uid).replace("\r", "\r\n")),
    "Latin-1 text": reply_with(lambda uid: build_acknowledgement(uid, suffix="|gepr\xfcft")),
    "after a stale reply": reply_with(
        lambda uid: build_acknowledgement("OLD", "AE") + build_acknowledgement(uid)
    ),
    "split": lambda connection, uid: send_slowly(connection, build_acknowledgement(uid).encode(), 0.001),
}


@pytest.mark.parametrize("name", ACCEPTING_REPLIES)
def test_acknowledgement_of_this_message_delivers_it(exchange_message, name):
    harness, (frame,) = exchange_message(ACCEPTING_REPLIES[name])
    assert list_states(harness) == ["delivered"] and frame.startswith(b"\x0bMSH|")


def reject_with(code):
    details = f"|{QUOTED_NAME} is unknown\rERR|||204^{QUOTED_NAME}^HL70357|E"
    return reply_with(lambda uid: build_acknowledgement(uid, code, details))


def close_after_reply(connection, control_id):
    connection.sendall(build_acknowledgement(control_id).encode()[:-3])
    connection.close()


FAILING_REPLIES = {
    **{code: (reject_with(code), f"it answers {code} with error 204") for code in ("AE", "AR", "CE", "CR")},
    "unknown code": (reject_with(QUOTED_NAME), "not an HL7 acknowledgement"),
    "other message": (reply_with(lambda uid: build_acknowledgement(f"{uid}2")), "AA for another message"),
    "no control ID": (reply_with(lambda _: build_acknowledgement("")), "AA for another message"),
    "garbage": (reply_with(lambda _: f"\x0b{QUOTED_NAME}\xff\x1c\r"), "not an HL7 acknowledgement"),
    "unterminated": (close_after_reply, "not an HL7 acknowledgement"),
    "oversized": (reply_with(lambda _: "\x0b" + "A" * 2**20), "its reply exceeds"),
    "closed": (lambda connection, _: connection.close(), "no acknowledgement"),
}


@pytest.mark.parametrize("name", FAILING_REPLIES)
def test_other_replies_are_reported_without_their_text_and_retried(exchange_message, caplog, name):
    reply, expected = FAILING_REPLIES[name]
    harness, frames = exchange_message(reply)
    status = harness.run_command("status", "--json")
    assert list_states(harness) == ["pending"] and expected in status
    assert expected in caplog.text and QUOTED_NAME not in caplog.text + status
    make_due(harness)
    deliver_batches(harness)
    assert frames == [frames[0]] * 2


@pytest.mark.parametrize(
    "reply",
    [lambda *_: None, lambda connection, uid: send_slowly(connection, build_acknowledgement(uid).encode())],
    ids=["silent", "slow"],
)
def test_deadline_covers_the_entire_reply(exchange_message, reply):
    harness, _ = exchange_message(reply, timeout_seconds=0.3)
    assert list_states(harness) == ["pending"] and "acknowledgement" in list_errors(harness)[0]


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_independent_receiver_gets_a_name_with_frame_markers_over_tls(
    make_harness, start_server, certificates
):
    receiver = start_server(Hl7Receiver(build_tls_context(certificates, ssl.PROTOCOL_TLS_SERVER, "pacs")))
    harness = make_harness(hl7=[receiver.settings | {"tls": True}], tls=build_tls_section(certificates))
    enqueue_result(harness, build_not_analysed(build_header(PatientName="a|\x1c\rb=山田^太郎")))
    deliver_batches(harness)
    assert list_states(harness) == ["delivered"]
    assert_valid_message(receiver.messages[0])
    assert get_field(receiver.messages[0], "PID", 5) == r"a\F\\X1C\\X0D\b^^^^^^L~山田^太郎^^^^^L^I"


def test_untrusted_receiver_gets_nothing(make_harness, start_server, certificates):
    receiver = start_server(Hl7Receiver(build_tls_context(certificates, ssl.PROTOCOL_TLS_SERVER, "stranger")))
    harness = make_harness(hl7=[receiver.settings | {"tls": True}], tls=build_tls_section(certificates))
    enqueue_result(harness, build_not_analysed())
    deliver_batches(harness)
    assert receiver.messages == [] and "not trusted" in list_errors(harness)[0]
