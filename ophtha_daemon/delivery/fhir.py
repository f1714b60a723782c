"""Delivery of FHIR transactions. A response may quote patient data or a secret, so no text is kept."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal
from urllib.parse import quote_plus

import requests
from pydantic import BaseModel, Field, ValidationError

from ophtha_daemon.core.record_settings import FhirDestination
from ophtha_daemon.core.setting_types import BearerToken
from ophtha_daemon.delivery.fhir_bundles import build_bundle
from ophtha_daemon.delivery.http import describe_status, open_session
from ophtha_daemon.delivery.record_transport import open_message
from ophtha_daemon.delivery.transport import DeliveryResult, RejectedError, UnconfirmedError
from ophtha_daemon.dicom.client import PeerUnavailableError, PeerUnreachableError
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Delivery

_MEDIA_TYPE = "application/fhir+json"
# These statuses concern the transaction. Servers answer 400, 404 or 412 to an unresolved patient.
_TRANSACTION_ERROR_STATUSES = (400, 404, 409, 410, 412, 413, 422)
_REFRESH_FRACTION = 0.9


class _TokenResponse(BaseModel):
    access_token: Annotated[BearerToken, Field(min_length=1)]
    expires_in: float | None = None


class _EntryResponse(BaseModel):
    status: Annotated[str, Field(pattern=r"^[1-5][0-9]{2}(\s|$)", coerce_numbers_to_str=True)]


class _Entry(BaseModel):
    response: _EntryResponse


class _TransactionResponse(BaseModel):
    type: Literal["transaction-response"]
    entry: list[_Entry]


class FhirTransport:
    def __init__(self, home: Home, destination: FhirDestination) -> None:
        self._home, self._destination = home, destination
        self._token, self._refresh_time = destination.token, float("-inf")

    @contextmanager
    def open_connection(self) -> Iterator[None]:
        with open_session(self._home, self._destination.url) as self._session:
            self._session.headers.update({"Accept": _MEDIA_TYPE, "Prefer": "return=minimal"})
            yield

    def send_artifact(self, delivery: Delivery) -> DeliveryResult:
        with open_message(self._home, delivery, with_pdf=self._destination.pdf) as message:
            bundle = build_bundle(message, self._destination)
            response = self.send_request("POST", "", json=bundle)
            _check_response(response, len(bundle["entry"]))
        return DeliveryResult()

    def send_request(self, method: str, path: str, **options: Any) -> requests.Response:
        """With client credentials, renew the token before it expires, and once after HTTP 401."""
        has_client = bool(self._destination.token_url)
        if is_renewed := has_client and time.monotonic() >= self._refresh_time:
            self._fetch_token()
        headers = {"Content-Type": _MEDIA_TYPE}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token.get_secret_value()}"
        response = self._session.request(method, self._destination.url + path, headers=headers, **options)
        if response.status_code == 401 and has_client:
            self._refresh_time = float("-inf")
            return response if is_renewed else self.send_request(method, path, **options)
        return response

    def _fetch_token(self) -> None:
        """Use the client credentials grant with HTTP Basic authentication (RFC 6749 4.4, 2.3.1)."""
        destination, started = self._destination, time.monotonic()
        credentials = (
            quote_plus(destination.client_id),
            quote_plus(destination.client_secret.get_secret_value()),
        )
        form = {"grant_type": "client_credentials", "scope": destination.scope or None}
        try:
            with open_session(self._home, destination.token_url) as session:
                response = session.post(destination.token_url, form, auth=credentials)
            if not response.ok:
                raise PeerUnavailableError(
                    f"it answers HTTP {response.status_code}; check the client and scope"
                )
            token = _TokenResponse.model_validate_json(response.content)
        except (PeerUnavailableError, ValidationError) as error:
            reason = error if isinstance(error, PeerUnavailableError) else "its answer has no access token"
            raise PeerUnreachableError(f"token_url: {reason}") from None
        self._token = token.access_token
        lifetime = float("inf") if token.expires_in is None else token.expires_in
        self._refresh_time = started + _REFRESH_FRACTION * lifetime


def _check_response(response: requests.Response, entry_count: int) -> None:
    status = response.status_code
    if status in _TRANSACTION_ERROR_STATUSES:
        hint = "see its log, and check that it knows the patient under patient_systems"
        raise RejectedError(f"it answers HTTP {status}; {hint}")
    if status == 500:
        raise UnconfirmedError(describe_status(status))
    if not response.ok:  # A gateway's error may follow a commit.
        error_type = PeerUnreachableError if status < 500 or status == 503 else PeerUnavailableError
        raise error_type(describe_status(status))
    try:
        entries = _TransactionResponse.model_validate_json(response.content).entry
    except ValidationError:
        entries = []
    if len(entries) != entry_count:  # A login page or a proxy also returns 200.
        raise UnconfirmedError("its answer does not confirm the transaction; check that url is a FHIR base")
    for entry in entries:
        if (entry_status := entry.response.status[:3]) not in ("200", "201", "204"):
            raise UnconfirmedError(f"it answers {entry_status} for an entry of the transaction; see its log")
