"""Health records for tests: hl7apy's MLLP server, Medplum's FHIR router, and a scriptable FHIR mock."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import requests
from fhir.resources.R4B.bundle import Bundle
from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.mllp import AbstractHandler, MLLPServer
from hl7apy.parser import parse_message

from ophtha_daemon.demo.pacs import LOOPBACK
from ophtha_daemon.reports.record_results import build_record_results
from ophtha_daemon.store import outbox, record_orders
from ophtha_daemon.store.database import get_current_time
from ophtha_daemon.store.tables import Analysis, Exam, Mode, Revision
from tests.conftest import skip_or_fail

_MEDPLUM_DIRECTORY = Path(__file__).with_name("fhir_server")


def assert_valid_message(text):
    message = parse_message(text, validation_level=VALIDATION_LEVEL.STRICT, find_groups=True)
    assert message.version == "2.5.1" and message.validate()


def assert_valid_bundle(bundle):
    """The library has R4B models, which equal R4's for the resources that Ophtha sends."""
    Bundle.model_validate(bundle)


def list_segments(text, name):
    """Return the fields of each `name` segment by their number. An absent field is empty."""
    rows = (line.split("|") for line in text.split("\r") if line.startswith(f"{name}|"))
    return [[name, *["|"] * (name == "MSH"), *row[1:], *[""] * 40] for row in rows]


def get_field(text, name, number):
    return list_segments(text, name)[0][number]


def get_observations(text):
    """Return (value, flag, status) by observation code. A coded value is reduced to its code."""
    rows = list_segments(text, "OBX")
    return {row[3].split("^")[0]: (row[5].split("^")[0], row[8], row[11]) for row in rows}


def build_acknowledgement(control_id, code="AA", suffix=""):
    header = r"MSH|^~\&|RECORD||OPHTHA||20260105103100||ACK^R01^ACK|1|P|2.5.1"
    return f"\x0b{header}\rMSA|{code}|{control_id}{suffix}\r\x1c\r"


def _start_serving(server, context):
    if context:
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


class Hl7Receiver:
    """`get_code(message)` returns the acknowledgement code."""

    def __init__(self, context=None, port=0):
        self.messages, self.get_code = [], lambda _: "AA"
        receiver = self

        class Handler(AbstractHandler):
            def reply(self):
                text = self.incoming_message
                receiver.messages.append(text)
                return build_acknowledgement(get_field(text, "MSH", 10), receiver.get_code(text))

        self._server = _start_serving(MLLPServer(LOOPBACK, port, {"ORU^R01^ORU_R01": (Handler,)}), context)
        self.settings = {"host": LOOPBACK, "port": self._server.server_address[1]}

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class MockFhirServer:
    """`get_response(bundle)` and `get_token_response()` return (status, JSON body[, headers])."""

    def __init__(self, context=None, port=0):
        self.bundles, self.authorizations, self.token_requests = [], [], []
        self.get_response = lambda bundle: (200, build_response(["201 Created"] * len(bundle["entry"])))
        self.get_token_response = lambda: (200, {"access_token": f"issued-{len(self.token_requests)}"})
        self.metadata = {"resourceType": "CapabilityStatement", "fhirVersion": "4.0.1"}
        mock = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path == "/token":
                    mock.token_requests.append((self.headers["Authorization"], body.decode()))
                    return self.send_json(*mock.get_token_response())
                mock.bundles.append(json.loads(body))
                mock.authorizations.append(self.headers["Authorization"])
                return self.send_json(*mock.get_response(mock.bundles[-1]))

            def do_GET(self):
                self.send_json(200, mock.metadata)

            def send_json(self, status, body, headers=()):
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        self._server = _start_serving(ThreadingHTTPServer((LOOPBACK, port), Handler), context)
        self.port = self._server.server_port
        self.origin = f"http{'s' * bool(context)}://{LOOPBACK}:{self.port}"
        self.settings = {"url": f"{self.origin}/fhir"}

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def build_response(statuses):
    entries = [{"response": {"status": status}} for status in statuses]
    return {"resourceType": "Bundle", "type": "transaction-response", "entry": entries}


class MedplumServer:
    def __init__(self):
        if not (_MEDPLUM_DIRECTORY / "node_modules").exists():
            skip_or_fail(f"run `npm install --no-package-lock` in {_MEDPLUM_DIRECTORY}")
        command = ["node", _MEDPLUM_DIRECTORY / "server.js"]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url = f"http://{LOOPBACK}:{int(self._process.stdout.readline())}/fhir"
        self.session = requests.Session()
        self.session.trust_env = False

    def list_resources(self, resource_type, patient_id=None):
        entries = self.session.get(f"{self.url}/{resource_type}?_count=1000").json().get("entry", ())
        resources = [entry["resource"] for entry in entries]
        return [
            item
            for item in resources
            if not patient_id or item["subject"]["identifier"]["value"] == patient_id
        ]

    def close(self):
        self._process.terminate()
        self._process.communicate()


def enqueue_result(harness, report, exam_key="exam"):
    """Queue `report` for the health records as the next revision of an exam. No model runs."""
    home = harness.home
    with home.database.begin_write() as session:
        exam = session.query(Exam).filter_by(key=exam_key).one_or_none()
        exam = exam or Exam(key=exam_key, task=report.task, patient_id="P1", issuer="")
        times = {"created_at": get_current_time(session)}
        revision = Revision(number=len(exam.revisions) + 1, image_ids=[], is_requested=False, **times)
        exam.revisions.append(revision)
        analysis = Analysis(
            revision=revision, mode=Mode.ACTIVE, software_version="", scores=[], results=[], **times
        )
        analysis.failure = report.failure
        session.add_all([exam, analysis])
        session.flush()
        results = build_record_results(report)
        record_orders.enqueue_results(session, analysis, results, home.settings.record_destination_names, 2)
    outbox.create_notifier(home.spool).notify_waiters()
