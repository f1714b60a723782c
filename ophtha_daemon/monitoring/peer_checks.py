"""`ophtha doctor` checks of a destination. They store no object."""

from pydicom.uid import EncapsulatedPDFStorage, KeyObjectSelectionDocumentStorage

from ophtha_daemon.core.settings import Destination, Peer, WebDestination
from ophtha_daemon.delivery import commitment
from ophtha_daemon.delivery.dicomweb import open_dicomweb
from ophtha_daemon.delivery.dimse import open_dimse
from ophtha_daemon.delivery.http import describe_status
from ophtha_daemon.delivery.sop_classes import SR_CLASSES
from ophtha_daemon.dicom.client import PeerUnavailableError, get_accepted_classes
from ophtha_daemon.dicom.network import VERIFICATION
from ophtha_daemon.dicom.query import open_archive
from ophtha_daemon.monitoring.check_results import FAILED, OK, WARNING, CheckMessages
from ophtha_daemon.monitoring.record_checks import check_record
from ophtha_daemon.store.home import Home


def check_destination(home: Home, destination: Destination) -> CheckMessages:
    try:
        if isinstance(destination, Peer):
            yield from _check_storage(home, destination)
            yield from _check_retrieval(home, destination)
        elif isinstance(destination, WebDestination):
            yield from _check_dicomweb(home, destination)
        else:
            yield from check_record(home, destination)
    except PeerUnavailableError as error:
        yield FAILED, f"{error}."


def _check_storage(home: Home, peer: Peer) -> CheckMessages:
    with open_dimse(home, peer, VERIFICATION) as channel:
        accepted = get_accepted_classes(channel.association)
        if VERIFICATION not in accepted:
            yield WARNING, "it does not offer C-ECHO; enable Verification there."
        elif (status := channel.association.send_c_echo().get("Status")) is None:
            raise PeerUnavailableError("no answer to the C-ECHO; see its log")
        elif status:
            yield FAILED, f"it answers C-ECHO with status 0x{status:04X}; see its log."
        else:
            yield OK, f"it answers C-ECHO{' over TLS' * peer.tls}."
    accepted_names = (name for name in (peer.sr_class, *SR_CLASSES) if SR_CLASSES[name] in accepted)
    name = next(accepted_names, peer.sr_class)
    if name != peer.sr_class:
        rejected = SR_CLASSES[peer.sr_class].name
        yield WARNING, f'it refuses {rejected}, so another class is sent; set its sr_class = "{name}".'
    for sop_class in (SR_CLASSES[name], KeyObjectSelectionDocumentStorage, EncapsulatedPDFStorage):
        if sop_class in accepted:
            yield OK, f"it accepts {sop_class.name}."
        else:
            yield FAILED, f"it refuses {sop_class.name}; enable {sop_class} there for Ophtha's AE title."
    if commitment.SOP_CLASS in accepted:
        yield OK, "it offers storage commitment."
    elif peer.commitment:
        yield FAILED, f"{commitment.NOT_OFFERED}."


def _check_retrieval(home: Home, peer: Peer) -> CheckMessages:
    if peer.retrieve == "never":
        return
    try:
        with open_archive(home.settings, home.directory, peer) as archive:
            archive.find_matches("STUDY", StudyInstanceUID="2.25.0")
    except PeerUnavailableError as error:
        yield WARNING if peer.retrieve == "auto" else FAILED, f"{error}."
    else:
        yield OK, f"it answers C-FIND, and offers C-{archive.method.upper()}."


def _check_dicomweb(home: Home, destination: WebDestination) -> CheckMessages:
    with open_dicomweb(home, destination) as channel:
        status = channel.send_test_query()
    if status < 300:
        yield OK, "it answers QIDO-RS. Its accepted SOP classes cannot be queried: see `ophtha status`."
    elif status in (403, 405, 501):  # The account or the server may be store-only.
        yield WARNING, f"{describe_status(status)}, unless it is store-only."
    else:
        yield FAILED, f"{describe_status(status)}."
    if destination.url.startswith("http:") and (destination.token or destination.password):
        yield WARNING, "its credentials are sent unencrypted; use https."
