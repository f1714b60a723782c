"""`/healthz` and `/metrics`. The scheduler serves them, so that worker instances need no ports."""

import json
import logging
import socket
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from prometheus_client import CONTENT_TYPE_LATEST

from ophtha_daemon.core.processes import format_exception_location
from ophtha_daemon.monitoring.metrics import Metrics
from ophtha_daemon.monitoring.model_errors import list_model_errors
from ophtha_daemon.monitoring.watch_status import describe_directories
from ophtha_daemon.store.capacity import is_disk_low
from ophtha_daemon.store.database import StoreError
from ophtha_daemon.store.heartbeats import count_running_roles
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Mode

log = logging.getLogger(__name__)


def list_health_errors(home: Home) -> list[str]:
    errors = ["the spool's disk is low"] if is_disk_low(home) else []
    try:
        with home.database.begin_read() as session:
            roles = count_running_roles(session)
            errors += [error.summary for error in list_model_errors(session, home, Mode.ACTIVE)]
            directories = describe_directories(session, home.settings)
            errors += [f"{row['directory']}: {row['error']}" for row in directories if row["error"]]
    except StoreError:
        return [*errors, "the database does not answer"]
    return errors + [f"no {role} is running" for role, count in roles.items() if not count]


class Endpoints:
    def __init__(self, home: Home) -> None:
        self._home, self._metrics = home, Metrics(home)
        self._server: _Server | None = None
        self._has_warned = False

    def ensure_running(self) -> None:
        """Start the server if its port is free. A busy port is only logged, so that analysis continues."""
        settings = self._home.settings.monitoring
        if self._server is None:
            try:
                self._server = _Server(self._home, self._metrics)
            except OSError as error:
                if not self._has_warned:
                    log.warning("no metrics: cannot bind port %d: %s", settings.port, error.strerror)
                self._has_warned = True
            else:
                threading.Thread(target=self._server.serve_forever, args=(0.2,), daemon=True).start()
                log.info("/healthz and /metrics are on port %d", settings.port)
        self._metrics.count_events()

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()


class _Server(ThreadingTCPServer):
    """Replaces `HTTPServer`, which does a DNS lookup of its own host name."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, home: Home, metrics: Metrics) -> None:
        self.home, self.metrics = home, metrics
        settings = home.settings.monitoring
        self.address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        super().__init__((settings.host, settings.port), _Handler)

    def handle_error(self, *_: object) -> None:
        if (error := sys.exception()) and not isinstance(error, ConnectionError):
            log.error("%s", format_exception_location(error))


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._send_body(HTTPStatus.OK, CONTENT_TYPE_LATEST, self.server.metrics.render_text())
        elif path == "/healthz":
            errors = list_health_errors(self.server.home)
            body = json.dumps({"healthy": not errors, "problems": errors}).encode()
            status = HTTPStatus.SERVICE_UNAVAILABLE if errors else HTTPStatus.OK
            self._send_body(status, "application/json", body)
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, *_: object) -> None:
        """Do not log requests."""

    def _send_body(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
