"""`ophtha doctor` checks of a health record. They send no result."""

from contextlib import suppress

from ophtha_daemon.core.record_settings import FhirDestination, Hl7Destination, RecordDestination, is_exposed
from ophtha_daemon.delivery.fhir import FhirTransport
from ophtha_daemon.delivery.http import describe_status
from ophtha_daemon.delivery.mllp import MllpTransport
from ophtha_daemon.monitoring.check_results import FAILED, OK, WARNING, CheckMessages
from ophtha_daemon.store import record_orders
from ophtha_daemon.store.home import Home


def check_record(home: Home, destination: RecordDestination) -> CheckMessages:
    if isinstance(destination, Hl7Destination):
        MllpTransport(home, destination).open_socket().close()
        yield OK, f"it accepts connections{' over TLS' * destination.tls}. HL7 has no test message."
    else:
        yield from _check_fhir(home, destination)
    with home.database.begin_read() as session:
        withheld = record_orders.describe_withheld_results(session)
    if withheld:
        yield WARNING, f"{withheld}. Correct it at the device, and send the images again."


def _check_fhir(home: Home, destination: FhirDestination) -> CheckMessages:
    transport, version = FhirTransport(home, destination), ""
    with transport.open_connection():
        response = transport.send_request("GET", "/metadata?_summary=true")
    with suppress(ValueError, LookupError, TypeError):
        version = str(response.json()["fhirVersion"])
    if not response.ok:
        yield FAILED, f"{describe_status(response.status_code)}."
    elif not version.startswith(("4.0", "4.3")):
        yield FAILED, "it is not the base URL of a FHIR R4 server; check url."
    else:
        yield OK, "it is a FHIR R4 server. Write access cannot be tested: see `ophtha status`."
    if not destination.patient_systems:
        yield WARNING, "it may not link results to their patients; set patient_systems."
    if is_exposed(destination.url):
        yield WARNING, "results are sent unencrypted; use https."
