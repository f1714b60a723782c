"""The issuer of a patient ID: IssuerOfPatientID and its qualifiers (PS3.3 table 10-18), as one string.

The string is IssuerOfPatientID followed by one `key=value` for each stated qualifier, such as
`NORTH universal_id=2.25.1 universal_id_type=ISO`. It is stored and hashed, so the format must not change.
"""

import re
from collections.abc import Collection
from itertools import combinations
from urllib.parse import quote, unquote

from pydicom import Dataset

from ophtha_daemon.dicom.header import get_items, get_text

QUALIFIERS_SEQUENCE = "IssuerOfPatientIDQualifiersSequence"

# Key: the path of the attribute within the item of QUALIFIERS_SEQUENCE.
_QUALIFIER_PATHS = {
    "universal_id": ("UniversalEntityID",),
    "universal_id_type": ("UniversalEntityIDType",),
    "identifier_type": ("IdentifierTypeCode",),
    "facility": ("AssigningFacilitySequence", "LocalNamespaceEntityID"),
    "facility_id": ("AssigningFacilitySequence", "UniversalEntityID"),
    "facility_id_type": ("AssigningFacilitySequence", "UniversalEntityIDType"),
    **{
        key + suffix: (sequence, attribute)
        for key, sequence in (
            ("jurisdiction", "AssigningJurisdictionCodeSequence"),
            ("agency", "AssigningAgencyOrDepartmentCodeSequence"),
        )
        for suffix, attribute in (
            ("", "CodeValue"),
            ("_long", "LongCodeValue"),
            ("_urn", "URNCodeValue"),
            ("_scheme", "CodingSchemeDesignator"),
        )
    },
}
_QUALIFIER_PATTERN = re.compile(rf"(?:^| )({'|'.join(_QUALIFIER_PATHS)})=(\S+)")


def read_issuer(dataset: Dataset) -> str:
    """Return the issuer string. Without qualifiers it equals IssuerOfPatientID."""
    components = {"name": get_text(dataset, "IssuerOfPatientID")}
    if qualifiers := get_items([dataset], QUALIFIERS_SEQUENCE):
        for key, (*sequences, attribute) in _QUALIFIER_PATHS.items():
            items = get_items(qualifiers, *sequences) if sequences else qualifiers
            components[key] = get_text(items[0], attribute) if items else ""
    return _format_issuer(components)


def write_issuer(dataset: Dataset, issuer: str) -> None:
    """Set the attributes from which `read_issuer` returns `issuer`."""
    components = parse_issuer(issuer)
    dataset.IssuerOfPatientID = components.pop("name", "")
    for key, value in components.items():
        *sequences, attribute = QUALIFIERS_SEQUENCE, *_QUALIFIER_PATHS[key]
        item = dataset
        for sequence in sequences:
            item = item.setdefault(sequence, [Dataset()]).value[0]
        setattr(item, attribute, value)
        if attribute.endswith("CodeValue"):
            item.CodeMeaning = value[:64]


def strip_qualifiers(issuer: str) -> str:
    return _QUALIFIER_PATTERN.sub("", issuer)


def has_conflict(first: str, second: str) -> bool:
    """Return whether IssuerOfPatientID differs, or a qualifier that both issuers state."""
    components, others = parse_issuer(first), parse_issuer(second)
    return components.get("name") != others.get("name") or any(
        components[key] != others[key] for key in components.keys() & others.keys()
    )


def is_same_issuer(first: str, second: str) -> bool:
    """Return whether the issuers have no conflict, and identify a common authority or both identify none."""
    keys, other_keys = (
        {key for key in parse_issuer(issuer) if not key.endswith(("_type", "_scheme"))}
        for issuer in (first, second)
    )
    return not has_conflict(first, second) and (keys == other_keys or not keys.isdisjoint(other_keys))


def merge_issuers(issuer: str, candidates: Collection[str]) -> str:
    """Add to `issuer` the qualifiers of the matching `candidates`, unless those conflict with each other."""
    matches = [issuer, *(candidate for candidate in candidates if is_same_issuer(issuer, candidate))]
    if any(has_conflict(*pair) for pair in combinations(matches, 2)):
        return issuer
    return _format_issuer({key: value for match in matches for key, value in parse_issuer(match).items()})


def _format_issuer(components: dict[str, str]) -> str:
    qualifiers = (f"{key}={quote(components[key], ':/')}" for key in _QUALIFIER_PATHS if components.get(key))
    return " ".join(filter(None, (components.get("name"), *qualifiers)))


def parse_issuer(issuer: str) -> dict[str, str]:
    components = {key: unquote(value) for key, value in _QUALIFIER_PATTERN.findall(issuer)}
    return components | ({"name": name} if (name := strip_qualifiers(issuer)) else {})
