"""Report delivery by STOW-RS (PS3.18 10.5)."""

import contextlib
from collections.abc import Iterator
from io import BytesIO

import requests
from pydicom import Dataset
from urllib3.fields import RequestField
from urllib3.filepost import choose_boundary, encode_multipart_formdata

from ophtha_daemon.core.settings import WebDestination
from ophtha_daemon.delivery.channel import check_failure_status
from ophtha_daemon.delivery.http import describe_status, open_session
from ophtha_daemon.delivery.transport import RejectedError, UnconfirmedError
from ophtha_daemon.delivery.web_responses import iterate_items, parse_response
from ophtha_daemon.dicom.client import PeerUnavailableError, PeerUnreachableError
from ophtha_daemon.store.home import Home

# These statuses concern the object. Other errors concern the server, the URL or the credentials.
_OBJECT_ERROR_STATUSES = (400, 409, 413, 415, 500)
_PROCESSING_FAILURE = 0x0110


class WebChannel:
    def __init__(self, session: requests.Session, url: str) -> None:
        self._session, self._url = session, url

    def store_report(self, report: Dataset) -> None:
        response = self._post_instance(report)
        status, uid = response.status_code, report.SOPInstanceUID
        if not response.ok and status not in _OBJECT_ERROR_STATUSES:
            raise (PeerUnreachableError if status < 500 else PeerUnavailableError)(describe_status(status))
        results = parse_response(response)
        if (reason := _get_failure_reason(results, uid)) is not None:
            # Some servers report a duplicate as a processing failure, so a query decides.
            if reason != _PROCESSING_FAILURE or not self._has_instance(report):
                check_failure_status(reason, report.SOPClassUID)
            return
        stored_items = iterate_items(results, "ReferencedSOPSequence")
        if response.ok and any(item.get("ReferencedSOPInstanceUID") == uid for item in stored_items):
            return
        if (response.ok or status == 409) and self._has_instance(report):
            return
        if response.ok:  # A login page or a proxy also returns 200.
            raise UnconfirmedError(
                "its answer does not confirm the object; check that url is a DICOMweb root"
            )
        raise (UnconfirmedError if status == 500 else RejectedError)(describe_status(status))

    def _post_instance(self, report: Dataset) -> requests.Response:
        report.save_as(file := BytesIO(), enforce_file_format=True)
        part = RequestField("", file.getvalue(), headers={"Content-Type": "application/dicom"})
        body, _ = encode_multipart_formdata([part], boundary := choose_boundary())
        content_type = f'multipart/related; type="application/dicom"; boundary="{boundary}"'
        return self._session.post(f"{self._url}/studies", body, headers={"Content-Type": content_type})

    def _has_instance(self, report: Dataset) -> bool:
        """Query by QIDO-RS. The UID is compared, because a server may ignore the search parameter."""
        url = f"{self._url}/studies/{report.StudyInstanceUID}/series/{report.SeriesInstanceUID}/instances"
        response = self._session.get(url, params={"SOPInstanceUID": report.SOPInstanceUID})
        matches = parse_response(response) if response.ok else []
        return any(match.get("SOPInstanceUID") == report.SOPInstanceUID for match in matches)

    def send_test_query(self) -> int:
        """Return the HTTP status of a query with no match. STOW-RS cannot be tested without storing."""
        return self._session.get(f"{self._url}/studies", params={"StudyInstanceUID": "2.25.0"}).status_code


@contextlib.contextmanager
def open_dicomweb(home: Home, destination: WebDestination) -> Iterator[WebChannel]:
    with open_session(home, destination.url) as session:
        session.headers["Accept"] = "application/dicom+json"
        if destination.token:
            session.headers["Authorization"] = f"Bearer {destination.token.get_secret_value()}"
        elif destination.username:
            session.auth = destination.username.encode(), destination.password.get_secret_value().encode()  # type: ignore[assignment]
        yield WebChannel(session, destination.url)


def _get_failure_reason(results: list[Dataset], uid: str) -> int | None:
    """Return the failure reason for the instance `uid`, or None if `results` list no failure for it."""
    for keyword in ("FailedSOPSequence", "OtherFailuresSequence"):
        for item in iterate_items(results, keyword):
            if (item.get("ReferencedSOPInstanceUID") or uid) == uid:
                reason = item.get("FailureReason")
                return reason if isinstance(reason, int) else _PROCESSING_FAILURE
    return None
