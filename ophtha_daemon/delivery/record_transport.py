"""The steps that the HL7 and FHIR transports share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from pydicom import dcmread

from ophtha_daemon.core.record_results import OutgoingMessage
from ophtha_daemon.delivery.transport import RejectedError, TransientError
from ophtha_daemon.store import outbox, record_messages
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Delivery

log = logging.getLogger(__name__)


@contextmanager
def open_message(home: Home, delivery: Delivery, *, with_pdf: bool) -> Iterator[OutgoingMessage]:
    """Yield the message of `delivery` to a block that transmits it."""
    with home.database.begin_write() as session:
        message = record_messages.prepare_message(session, delivery)
    if message is None:
        raise TransientError("it was withdrawn")
    if with_pdf and not message.status.is_closed:
        message = replace(message, pdf=_read_pdf(home, delivery))
    try:
        yield message
    except RejectedError as error:
        with home.database.begin_write() as session:
            # A record that accepts only final results must not wait for the preliminary one.
            if record_messages.has_later_message(session, delivery):
                outbox.cancel_delivery(session, delivery, f"{error}; a later message replaces it")
        raise


def _read_pdf(home: Home, delivery: Delivery) -> bytes | None:
    """Return None for a lost or damaged file, which must not delay the result."""
    with home.database.begin_read() as session:
        file = record_messages.find_pdf_file(session, delivery.object)
    with suppress(Exception):  # pydicom raises many types for a damaged file.
        document = dcmread(home.spool.get_path(file or ""))
        if len(document.EncapsulatedDocument) >= (length := document.EncapsulatedDocumentLength):
            return document.EncapsulatedDocument[:length]
    log.warning("%s is sent without its PDF, which cannot be read", outbox.describe_delivery(delivery))
    return None
