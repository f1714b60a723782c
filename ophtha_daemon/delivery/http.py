"""An HTTP session with no proxies or redirects, and a total deadline for each request."""

import contextlib
import logging
import socket
import ssl
import threading
import time
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from ophtha_daemon.dicom.client import PeerUnavailableError, PeerUnreachableError, describe_failure

_MAX_BODY_BYTES = 2**22


class BoundedSession(requests.Session):
    """Raises `PeerUnavailableError`. Its message omits the URL, which may contain a secret."""

    def __init__(self, context: ssl.SSLContext | None, timeout: float) -> None:
        super().__init__()
        logging.getLogger("urllib3").setLevel(logging.CRITICAL + 1)  # It logs tracebacks and responses.
        self.trust_env = False  # No proxies, and no credentials from ~/.netrc.
        self._timeout, self._adapter = timeout, _Adapter(context)
        for scheme in ("http://", "https://"):
            self.mount(scheme, self._adapter)

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        # The `requests` timeout applies to each read, so it does not bound a slow response.
        deadline = threading.Timer(self._timeout, self._adapter.close_socket)
        started = time.monotonic()
        deadline.start()
        try:
            response = super().send(request, **options | {"timeout": self._timeout, "allow_redirects": False})
        except requests.RequestException as error:
            cause = TimeoutError() if time.monotonic() - started >= self._timeout else _find_root_cause(error)
            tls_error = cause if isinstance(cause, ssl.SSLError) else None  # Other errors can quote the URL.
            error_type = PeerUnavailableError if self._adapter.has_connected else PeerUnreachableError
            raise error_type(describe_failure(cause)) from tls_error
        finally:
            deadline.cancel()
        if 300 <= response.status_code < 400:
            raise PeerUnavailableError("it redirects, which is never followed; give the final address")
        return response


class _Adapter(HTTPAdapter):
    """Trusts only the CAs of `context`, and keeps its socket so that another thread can shut it down."""

    def __init__(self, context: ssl.SSLContext | None) -> None:
        self._context = context
        self._socket: socket.socket | None = None
        super().__init__()

    @property
    def has_connected(self) -> bool:
        return self._socket is not None

    def send(self, request: requests.PreparedRequest, *arguments: Any, **options: Any) -> requests.Response:
        """Read the body unless it is streamed. `requests` would read it, or a redirect's, without a limit."""
        response, body = super().send(request, *arguments, **options), bytearray()
        if response.is_redirect or not options.get("stream"):
            for chunk in response.iter_content(2**16):
                body += chunk
                if len(body) > _MAX_BODY_BYTES:
                    response.close()
                    raise PeerUnavailableError(f"its response exceeds {_MAX_BODY_BYTES >> 20} MB; check url")
            response._content = bytes(body)
        return response

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, **options, ssl_context=self._context)

    def cert_verify(self, *_: Any) -> None:
        """Do nothing: the default adds certifi's CAs to the context."""

    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> Any:
        adapter = self
        pool: Any = super().get_connection_with_tls_context(*arguments, **options)

        class Connection(type(pool).ConnectionCls):  # type: ignore[misc]
            def connect(self) -> None:
                super().connect()
                adapter._socket = self.sock

        pool.ConnectionCls = Connection
        return pool

    def close_socket(self) -> None:
        with contextlib.suppress(OSError):
            if self._socket:
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


def _find_root_cause(error: BaseException) -> BaseException:
    if isinstance(error, ssl.SSLError | TimeoutError) or not (cause := error.__cause__ or error.__context__):
        return error
    return _find_root_cause(cause)
