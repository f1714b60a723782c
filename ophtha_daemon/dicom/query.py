"""Hierarchical Study Root query and retrieval (PS3.4 C), which every provider must support."""

import datetime
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from pydicom import Dataset, uid
from pynetdicom import Association, build_context
from pynetdicom.status import code_to_category

from ophtha_daemon.core.settings import Peer, Settings
from ophtha_daemon.dicom import client
from ophtha_daemon.dicom.client import PeerUnavailableError
from ophtha_daemon.dicom.header import get_text
from ophtha_daemon.dicom.image_type import ANALYSED_CLASSES
from ophtha_daemon.dicom.pixels import DECODABLE_SYNTAXES, JPEG_XL_SYNTAXES

FIND, MOVE, GET = (f"1.2.840.10008.5.1.4.1.2.2.{number}" for number in (1, 2, 3))
WORKLIST_FIND = "1.2.840.10008.5.1.4.31"

# One context per class and syntax lets a PACS send without transcoding. An association allows only 128.
_RARE = (uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
GET_SYNTAXES = tuple(syntax for syntax in DECODABLE_SYNTAXES if syntax not in _RARE + JPEG_XL_SYNTAXES)

_UID_BATCH_SIZE = 200
_MAX_FIND_BYTES = 2**24
_MOVE_DESTINATION_UNKNOWN = 0xA801


@dataclass(frozen=True)
class Series:
    study_uid: str
    uid: str
    instance_uids: Sequence[str]


class Archive:
    def __init__(self, association: Association, peer: Peer) -> None:
        self.association = association
        accepted = client.get_accepted_classes(association)
        may_send = any(context.as_scp for context in association.accepted_contexts)
        is_supported = {"get": GET in accepted and may_send, "move": MOVE in accepted}
        usable = [name for name in is_supported if is_supported[name] and peer.retrieve in ("auto", name)]
        if FIND not in accepted or not usable:
            required = "C-GET or C-MOVE" if peer.retrieve == "auto" else f"C-{peer.retrieve.upper()}"
            raise PeerUnavailableError(
                f'it does not offer C-FIND with {required}; allow them there, or set its retrieve = "never"'
            )
        self.method = usable[0]

    def find_matches(self, level: str, **keys: str) -> list[Dataset]:
        """Return the C-FIND matches at `level`. An empty value in `keys` makes it a return key."""
        return send_query(self.association, _build_identifier(level, **keys), FIND)

    def find_studies(self, day: datetime.date, modalities: Collection[str]) -> list[str]:
        """Return study UIDs. A PACS may ignore `modalities` at this level, so `find_series` checks again."""
        keys = {"StudyDate": f"{day:%Y%m%d}", "StudyInstanceUID": ""}
        results = (self.find_matches("STUDY", ModalitiesInStudy=modality, **keys) for modality in modalities)
        uids = (get_text(match, "StudyInstanceUID") for matches in results for match in matches)
        return list(filter(None, dict.fromkeys(uids)))

    def find_series(self, study_uid: str, modalities: Collection[str]) -> Iterator[Series]:
        keys = {"StudyInstanceUID": study_uid}
        for series in self.find_matches("SERIES", SeriesInstanceUID="", Modality="", **keys):
            if (uid := get_text(series, "SeriesInstanceUID")) and get_text(series, "Modality") in modalities:
                return_keys = {"SOPInstanceUID": "", "SOPClassUID": ""}
                rows = self.find_matches("IMAGE", SeriesInstanceUID=uid, **keys, **return_keys)
                # SOPClassUID is an optional return key. An empty instance UID would request everything.
                rows = [row for row in rows if get_text(row, "SOPClassUID") in {"", *ANALYSED_CLASSES}]
                uids = (get_text(row, "SOPInstanceUID") for row in rows)
                yield Series(study_uid, uid, list(filter(None, uids)))

    def retrieve_instances(self, series: Series, uids: Sequence[str]) -> None:
        """Request `uids`. The caller checks which were received, since a PACS's counts can be wrong."""
        title = self.association.ae.ae_title
        keys = {"StudyInstanceUID": series.study_uid, "SeriesInstanceUID": series.uid}
        for batch in batched(uids, _UID_BATCH_SIZE, strict=False):
            identifier = _build_identifier("IMAGE", SOPInstanceUID="\\".join(batch), **keys)
            if self.method == "get":
                responses = self.association.send_c_get(identifier, GET)
            else:
                responses = self.association.send_c_move(identifier, title, MOVE)
            for status, _ in responses:
                _get_status_category(status, f"C-{self.method.upper()}")
                if status.Status == _MOVE_DESTINATION_UNKNOWN:
                    raise PeerUnavailableError(
                        f"it knows no move destination {title}; add the listener there"
                    )


@contextmanager
def open_archive(settings: Settings, home_directory: Path, peer: Peer) -> Iterator[Archive]:
    classes = [] if peer.retrieve == "move" else sorted(ANALYSED_CLASSES)
    contexts = client.build_default_contexts(FIND, MOVE, GET)
    contexts += [build_context(sop_class, syntax) for sop_class in classes for syntax in GET_SYNTAXES]
    timeout = settings.retrieval.timeout_seconds
    with client.open_association(settings, home_directory, peer, contexts, timeout, classes) as association:
        yield Archive(association, peer)


def send_query(association: Association, identifier: Dataset, sop_class: str) -> list[Dataset]:
    """Return all matches of a C-FIND, or raise `PeerUnavailableError`."""
    matches, byte_limit = [], client.get_received_byte_count(association) + _MAX_FIND_BYTES
    for status, match in association.send_c_find(identifier, sop_class):
        if (category := _get_status_category(status, "C-FIND")) not in ("Pending", "Success"):
            raise PeerUnavailableError(
                f"its C-FIND ends with status 0x{status.Status:04X}; check that it lets Ophtha query, "
                "and its limit on results"
            )
        if category == "Pending" and match is None:  # pynetdicom could not decode it.
            raise PeerUnavailableError("a C-FIND response cannot be decoded; see its log")
        if client.get_received_byte_count(association) > byte_limit:
            raise PeerUnavailableError(f"its C-FIND responses exceed {_MAX_FIND_BYTES >> 20} MB")
        if match:
            matches.append(match)
    return matches


def _build_identifier(level: str, **keys: str) -> Dataset:
    identifier = Dataset()
    for keyword, value in {"QueryRetrieveLevel": level, **keys}.items():
        setattr(identifier, keyword, value)
    return identifier


def _get_status_category(status: Dataset, service: str) -> str:
    if "Status" not in status:
        raise PeerUnavailableError(
            f"no answer to the {service}; check that it lets Ophtha query and retrieve, "
            "and retrieval.timeout_seconds"
        )
    return code_to_category(status.Status)
