"""Users' full names as DICOM person names: `family^given`."""

import re
import unicodedata

from ophtha_daemon.models.errors import OphthaError

_MAX_LENGTH = 64


def build_person_name(family: str, given: str = "") -> str:
    """Return a valid PN value, or "" without a name. Delimiters become spaces, and excess is truncated."""
    family, given = map(_normalise_component, (family, given))
    return f"{family[: _MAX_LENGTH - 1]}^{given}"[:_MAX_LENGTH].rstrip() if family or given else ""


def parse_full_name(text: str) -> str:
    """Parse "Family, Given" or "Family^Given". Other text is one component, since name order varies."""
    components = re.split(r"[,^\N{FULLWIDTH COMMA}]", text)
    length = len("^".join(map(_normalise_component, [*components, ""][:2])))
    if len(components) > 2 or length > _MAX_LENGTH or re.search(r"[\\=]", text):
        raise OphthaError(
            f'A full name is "Family, Given": at most {_MAX_LENGTH - 1} characters, without \\ or =.'
        )
    return build_person_name(*components)


def _normalise_component(text: str) -> str:
    characters = (" " if c in "^=\\" or unicodedata.category(c) in ("Cc", "Cs") else c for c in text)
    return " ".join(unicodedata.normalize("NFC", "".join(characters)).split())
