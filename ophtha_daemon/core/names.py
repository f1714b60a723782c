"""Folding of person names, for searching and for comparing identities."""

import re
import unicodedata

from anyascii import anyascii

_STROKE_LETTERS = str.maketrans({"ø": "o", "ł": "l", "\u0131": "i", "đ": "d", "æ": "a", "œ": "o"})
_DIGRAPHS = str.maketrans(
    {"ä": "ae", "æ": "ae", "ö": "oe", "ø": "oe", "œ": "oe", "ü": "ue", "å": "aa", "đ": "dj"}
)
_HIRAGANA_TO_KATAKANA = {code: code + 0x60 for code in range(ord("ぁ"), ord("ゖ") + 1)}
# Older systems store no small kana. Arabic and Persian keyboards differ in yeh and kaf.
_LETTER_VARIANTS = str.maketrans(
    "ァィゥェォッャュョ\u06cc\u0649\u06a9", "アイウエオツヤユヨ\u064a\u064a\u0643"
)
_IGNORED_NAMES = ("VARIATION SELECTOR", "ARABIC TATWEEL", "MODIFIER LETTER")


def decompose_letters(text: str) -> str:
    """Return `text` case-folded, in NFKD, and with base letters for those that Unicode does not decompose."""
    return unicodedata.normalize("NFKD", text.casefold()).translate(_STROKE_LETTERS)


def build_name_key(name: str) -> str:
    """Return the space-separated spellings of a DICOM person name, in which search terms are substrings."""
    spellings = []
    for group in name.split("="):
        original, with_digraphs = _list_variants(group)
        for variant in (original, with_digraphs, re.sub("(?<=[aou])e", "", original)):
            components = ["".join(_fold_words(component)) for component in variant.split("^")]
            spellings += components
            words = _fold_words(" ".join(variant.split("^")[:3]))  # Without prefix and suffix.
            if words and unicodedata.east_asian_width(words[0][0]) == "W":  # CJK names need no separator.
                spellings += "".join(words), "".join(words[1:] + words[:1])
    return " ".join(dict.fromkeys(filter(None, spellings)))


def parse_search_terms(text: str) -> list[set[str]]:
    """Return the spellings of each word of `text`. A name key matches if it contains one of every set."""
    return [set(spellings) for spellings in zip(*map(_fold_words, _list_variants(text)), strict=True)]


def list_id_spellings(text: str) -> set[str]:
    """A Japanese input method types full-width letters and digits."""
    return {text, unicodedata.normalize("NFKC", text)}


def _list_variants(text: str) -> tuple[str, str]:
    """Müller is typed as Muller or Mueller."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return text, text.translate(_DIGRAPHS)


def _fold_words(text: str) -> list[str]:
    letters = "".join(map(_fold_character, decompose_letters(text)))
    letters = letters.translate(_HIRAGANA_TO_KATAKANA).translate(_LETTER_VARIANTS)
    return unicodedata.normalize("NFC", letters).split()  # NFC restores Hangul syllables.


def _fold_character(character: str) -> str:
    """Return a space for punctuation, and nothing for an accent or an invisible character."""
    if character.isascii():
        return character if character.isalnum() else " "
    name, category = unicodedata.name(character, ""), unicodedata.category(character)
    if unicodedata.combining(character) or category == "Cf" or name.startswith(_IGNORED_NAMES):
        return ""
    if name.startswith("LATIN"):
        return re.sub("[^a-z]", "", anyascii(character).lower())
    return character if category[0] in "LMN" else " "
