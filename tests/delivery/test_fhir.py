"""Responses, credentials and settings of the FHIR transport."""

import base64
import logging
import ssl

import pytest
from typer.testing import CliRunner

from ophtha_daemon.cli import app
from ophtha_daemon.core.settings import parse_settings
from ophtha_daemon.delivery.sender import DestinationWorker
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store.home import Home
from tests.reports.examples import build_not_analysed
from tests.support.mock_peers import (
    build_tls_context,
    build_tls_section,
    deliver_batches,
    list_errors,
    list_states,
    make_due,
    run_doctor,
)
from tests.support.record_peers import MockFhirServer, build_response, enqueue_result

SECRET = "s3cret+word"
OUTCOME = {"resourceType": "OperationOutcome", "issue": [{"diagnostics": f"Phantom {SECRET}"}]}


@pytest.fixture
def server(start_server):
    return start_server(MockFhirServer())


def build_client(server):
    client = {"client_id": "ophtha", "client_secret": SECRET, "scope": "system/*.write"}
    return server.settings | client | {"token_url": f"{server.origin}/token"}


def send_results(harness, count):
    """Send each result in its own batch of one worker."""
    worker = DestinationWorker(harness.home, harness.home.settings.fhir[0])
    for index in range(count):
        enqueue_result(harness, build_not_analysed(), f"exam {index}")
        worker.deliver_batch()


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ((412, OUTCOME), "HTTP 412; see its log"),
        ((401, OUTCOME), "HTTP 401; check the login"),
        ((500, OUTCOME), "HTTP 500"),
        ((503, OUTCOME), "HTTP 503"),
        ((200, OUTCOME), "does not confirm"),
        ((200, "<html>"), "does not confirm"),
        ((200, build_response(["201"])), "does not confirm"),
        ((200, build_response(["201", "Phantom"])), "does not confirm"),
        ((200, build_response(["201", "422 Phantom"])), "422 for an entry"),
        ((200, build_response(["202 Accepted", "200"])), "202 for an entry"),
    ],
)
def test_unconfirmed_transaction_is_reported_and_repeated(make_harness, server, caplog, response, expected):
    caplog.set_level(logging.DEBUG)
    harness = make_harness(fhir=[server.settings | {"token": SECRET}])
    confirm, server.get_response = server.get_response, lambda _: response
    send_results(harness, 1)
    output = harness.run_command("status", "--json") + caplog.text
    assert list_states(harness) == ["pending"] and expected in list_errors(harness)[0]
    assert "Phantom" not in output and SECRET not in output
    server.get_response = confirm
    make_due(harness)
    deliver_batches(harness)
    assert list_states(harness) == ["delivered"] and server.bundles == [server.bundles[0]] * 2
    assert server.authorizations == [f"Bearer {SECRET}"] * 2


@pytest.mark.parametrize(
    ("expires_in", "expected"), [(3600, [1, 1]), (None, [1, 1]), (1e-6, [1, 2]), (0, [1, 2])]
)
def test_token_is_reused_until_it_expires(make_harness, server, expires_in, expected):
    issue_token = server.get_token_response
    server.get_token_response = lambda: (200, issue_token()[1] | {"expires_in": expires_in})
    send_results(make_harness(fhir=[build_client(server)]), 2)
    assert server.authorizations == [f"Bearer issued-{number}" for number in expected]
    assert server.token_requests[0] == (
        f"Basic {base64.b64encode(b'ophtha:s3cret%2Bword').decode()}",
        "grant_type=client_credentials&scope=system%2F%2A.write",
    )


def test_revoked_token_is_renewed_once(make_harness, server):
    confirm = server.get_response
    server.get_response = lambda bundle: confirm(bundle) if len(server.bundles) in (1, 3) else (401, OUTCOME)
    harness = make_harness(fhir=[build_client(server)])
    send_results(harness, 3)
    assert [header[-1] for header in server.authorizations] == ["1", "1", "2", "2", "3"]
    assert list_states(harness) == ["delivered", "delivered", "pending"]


@pytest.mark.parametrize(
    "response", [(401, {"error": SECRET}), (200, {"error": SECRET}), (200, {"access_token": f"{SECRET}\n"})]
)
def test_token_failure_sends_nothing_and_leaks_nothing(make_harness, server, caplog, response):
    server.get_token_response = lambda: response
    harness = make_harness(fhir=[build_client(server)])
    send_results(harness, 1)
    assert server.bundles == [] and list_errors(harness)[0].startswith("token_url: ")
    assert SECRET not in caplog.text + list_errors(harness)[0] + repr(harness.home.settings)


@pytest.mark.parametrize("handler", ["get_response", "get_token_response"])
def test_redirect_and_proxy_are_not_used(make_harness, server, start_server, monkeypatch, handler):
    other = start_server(MockFhirServer())
    monkeypatch.setenv("http_proxy", other.origin)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    setattr(server, handler, lambda *_: (307, {}, [("Location", f"{other.origin}/token")]))
    harness = make_harness(fhir=[build_client(server)])
    send_results(harness, 1)
    assert other.bundles == other.token_requests == [] and "it redirects" in list_errors(harness)[0]


def test_https_uses_the_configured_authority(make_harness, start_server, certificates):
    server = start_server(MockFhirServer(build_tls_context(certificates, ssl.PROTOCOL_TLS_SERVER, "pacs")))
    harness = make_harness(fhir=[build_client(server)], tls=build_tls_section(certificates))
    send_results(harness, 1)
    assert list_states(harness) == ["delivered"]


CLIENT = {"client_id": "ophtha", "client_secret": SECRET}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"url": "http://record.invalid", "token": SECRET}, "credentials need https"),
        ({"url": "http://127.0.0.1.invalid", "token": SECRET}, "credentials need https"),
        ({"token_url": "http://login.invalid", **CLIENT}, "credentials need https"),
        ({"token_url": "https://login.invalid", "token": SECRET, **CLIENT}, "or token, or neither"),
        (CLIENT, "set token_url"),
        ({"url": "https://record.invalid:99999"}, "must be https"),
        ({"url": f"https://ophtha:{SECRET}@record.invalid"}, "without credentials"),
        ({"token": f"Bearer {SECRET}"}, "without spaces"),
    ],
)
def test_unsafe_credentials_are_rejected_without_being_quoted(values, expected):
    with pytest.raises(OphthaError, match=expected) as raised:
        parse_settings({"fhir": [{"url": "https://record.invalid"} | values]})
    assert SECRET not in str(raised.value)


def test_init_adds_both_records(tmp_path):
    options = "--hl7", "[::1]:2575", "--fhir", "https://record.invalid/r4/"
    result = CliRunner().invoke(app, ["--home", str(tmp_path / "home"), "init", *options])
    assert "Results go to: hl7 (::1:2575), fhir (https://record.invalid/r4)" in result.stdout
    assert Home(tmp_path / "home").settings.record_destination_names == ["hl7", "fhir"]
    result = CliRunner().invoke(app, ["--home", str(tmp_path / "other"), "init", "--hl7", "record"])
    assert "--hl7 HOST:PORT" in str(result.exception) and not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("version", "expected"), [("4.0.1", "it is a FHIR R4 server"), ("3.0.2", "is not the base")]
)
def test_doctor_checks_both_records_and_sends_no_result(make_harness, server, version, expected):
    server.metadata["fhirVersion"] = version
    harness = make_harness(fhir=[build_client(server)], hl7=[{"host": "127.0.0.1", "port": server.port}])
    output = run_doctor(harness, "--json").stdout
    assert all(text in output for text in (expected, "set patient_systems", "it accepts connections"))
    assert server.bundles == [] and len(server.token_requests) == 1
