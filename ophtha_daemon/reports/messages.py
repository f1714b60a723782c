"""Report text that needs no image header. The CLI uses it too, so it must not import heavy libraries.

A result covers only the assessed images. No text for an unknown state has the prefix of a healthy result.
"""

import datetime

from ophtha_daemon.core.results import Eye, EyeResult
from ophtha_daemon.models.findings import Finding, GlaucomaDetails, Modality, Outcome, Region, Task
from ophtha_daemon.models.task_registry import TASK_SPECS
from ophtha_daemon.models.unsupported_inputs import get_unsupported_inputs

DISEASES = {Task.GLAUCOMA: "glaucoma", Task.FK: "fungal keratitis"}

_HEADLINES = {
    Outcome.NONE: "No signs of glaucoma seen",
    Outcome.NEGATIVE: "No fungal filaments seen",
    Outcome.POSITIVE: "Fungal filaments suspected",
    Outcome.INDETERMINATE: "Indeterminate: cannot tell",
    Outcome.UNGRADABLE: "Ungradable: the images could not be assessed",
}
SIGNED_HEADLINES = {
    Outcome.NONE: "No signs of glaucoma",
    Outcome.EARLY: "Signs of early glaucoma",
    Outcome.ADVANCED: "Signs of moderate or advanced glaucoma",
    Outcome.GLAUCOMA: "Signs of glaucoma, stage not determined",
    Outcome.NEGATIVE: _HEADLINES[Outcome.NEGATIVE],
    Outcome.POSITIVE: "Fungal filaments seen",
    Outcome.UNGRADABLE: _HEADLINES[Outcome.UNGRADABLE],
}
_STAGE_HEADLINES = {
    Outcome.EARLY: "early appearance",
    Outcome.ADVANCED: "moderate or advanced appearance",
    Outcome.GLAUCOMA: "stage not determined",
}
_BOTH_STAGES_HEADLINE = "early, or moderate or advanced appearance"
_INPUT_NAMES = {
    Modality.FUNDUS: "photographs",
    Modality.OCT: "OCT",
    Modality.IVCM: "confocal images",
    Region.MACULA: "macular OCT",
    Region.DISC: "optic disc OCT",
    Region.WIDE: "wide-field OCT",
}
UNSUPPORTED_LABEL = "not assessed"
NOT_ANALYSED = "Not analysed: neither eye was assessed"
NOT_ASSESSED = "Not assessed"

IMAGE_NOUNS = {Task.GLAUCOMA: "image", Task.FK: "frame"}
GRADES = {
    Outcome.NONE: "no glaucoma",
    Outcome.EARLY: "early",
    Outcome.ADVANCED: "moderate or advanced",
    Outcome.GLAUCOMA: "glaucoma",
}
SHORT_OUTCOMES = {
    Outcome.NONE: "no signs seen",
    Outcome.EARLY: "early glaucoma signs",
    Outcome.ADVANCED: "moderate or advanced",
    Outcome.GLAUCOMA: "signs of glaucoma",
    Outcome.NEGATIVE: "no filaments seen",
    Outcome.POSITIVE: "filaments suspected",
    Outcome.INDETERMINATE: "indeterminate",
    Outcome.UNGRADABLE: "ungradable",
}
BRANCHES = {"fundus": "photograph", "oct": "OCT", "vessels": "vessel pattern", "disc": "cup and rim"}
NO_INPUT = "was not assessed"
"""Follows a branch name. "No evidence" would be misread as no evidence of disease."""
NOT_A_GRADE = "No result could be drawn from these figures."

INTENDED_USE = "Automated decision support, which a clinician must confirm. Not a certified medical device."
UNVERIFIED = "UNVERIFIED: no clinician has reviewed this report."
VERIFIED = "VERIFIED: a clinician signed the conclusion."
UNVERIFIED_REVISION = "UNVERIFIED: no clinician has reviewed this revision."
SIGNED_USE = "The model's result is automated decision support. Not a certified medical device."
OVERRULED = "overruled by the signed conclusion"
DISAGREEMENT = "The signers' conclusions differ."
SEE_SIGNED_PDF = "Decision support; the PDF report has the signed conclusion and all notes"
SEE_NEW_FINDING = "NEW FINDING of the model since the sign-off; see the PDF report"
SEE_PDF = "UNVERIFIED decision support; the PDF report has all results and notes"
DEMONSTRATION = "DEMONSTRATION ONLY, NOT FOR PATIENT CARE: these results come from a demonstration model."

_EYES = {"R": "Right eye", "L": "Left eye", None: "Eye not stated"}
_UNKNOWN = {Task.GLAUCOMA: "glaucoma is not excluded", Task.FK: "infection is not excluded"}
_REVIEW_REQUIRED = "a clinician must review the images"
_OUT_OF_SCOPE = "visual fields and other disease not assessed"
_IMAGES = {Task.GLAUCOMA: "colour photograph or OCT volume", Task.FK: "confocal image"}
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


def get_eye_name(eye: Eye | None) -> str:
    return _EYES[eye]


def format_result(task: Task, result: EyeResult) -> str:
    """Return the headline and its limits, without the eye name or the reasons."""
    return "; ".join(format_result_parts(task, result.finding))


def get_outcome_label(finding: Finding) -> str:
    """Return the short form of the headline, for lists: an `Outcome` or `UNSUPPORTED_LABEL`."""
    if get_unsupported_inputs(finding):
        return UNSUPPORTED_LABEL
    probabilities = _get_grade_probabilities(finding)
    # Version 0.1.0 stored `advanced` where `early` was slightly more probable.
    is_overstaged = probabilities.get(Outcome.EARLY, 0) > probabilities.get(Outcome.ADVANCED, 0)
    return Outcome.GLAUCOMA if finding.outcome is Outcome.ADVANCED and is_overstaged else finding.outcome


def format_headline(finding: Finding) -> str:
    """Return a headline that agrees with the probabilities, within the 64 characters of a code meaning."""
    if names := [_INPUT_NAMES[unsupported] for unsupported in get_unsupported_inputs(finding)]:
        return f"{NOT_ASSESSED}: this model does not support {'these images' if names[1:] else names[0]}"
    if finding.outcome not in _STAGE_HEADLINES:
        return _HEADLINES[finding.outcome]
    stage = Outcome(get_outcome_label(finding))
    has_both_stages = stage is Outcome.GLAUCOMA and Outcome.EARLY in _get_grade_probabilities(finding)
    prefix = "Possible glaucoma" if Outcome.NONE in _get_grade_range(finding) else "Signs of glaucoma"
    return f"{prefix}: {_BOTH_STAGES_HEADLINE if has_both_stages else _STAGE_HEADLINES[stage]}"


def format_result_parts(task: Task, finding: Finding) -> tuple[str, str]:
    headline = format_headline(finding)
    frames = format_count(len(finding.used), "frame")
    match finding.outcome:
        case Outcome.NEGATIVE:
            return f"{headline} in {frames}", _UNKNOWN[task]
        case Outcome.POSITIVE:
            return headline, f"{frames} examined; review the flagged frames now and confirm by microbiology"
        case Outcome.INDETERMINATE if TASK_SPECS[task].has_frame_sequences and finding.flagged:
            headline += ", but some frames are suspicious"
            return headline, f"{_UNKNOWN[task]}; review the flagged frames now"
        case Outcome.UNGRADABLE if not get_unsupported_inputs(finding):
            return headline, f"{_UNKNOWN[task]}; repeat the imaging or examine the eye"
        case Outcome.INDETERMINATE | Outcome.UNGRADABLE:
            return headline, f"{_UNKNOWN[task]}; {_REVIEW_REQUIRED}"
        case Outcome.NONE:
            return headline + _format_inputs(finding), f"{_UNKNOWN[task]}; {_OUT_OF_SCOPE}"
        case _:
            return headline, "; ".join((*_list_grade_caveats(finding), _OUT_OF_SCOPE))


def _list_grade_caveats(finding: Finding) -> list[str]:
    probabilities, grade_range = _get_grade_probabilities(finding), _get_grade_range(finding)
    caveats = []
    if Outcome.NONE in grade_range:
        is_most_probable = probabilities[Outcome.NONE] == max(probabilities.values())
        status = "the most probable grade" if is_most_probable else "plausible"
        caveats.append(f'reported at a lowered threshold, although "{GRADES[Outcome.NONE]}" is {status}')
    if {Outcome.EARLY, Outcome.ADVANCED} <= set(grade_range):
        caveats.append("the stage is uncertain")
    return caveats


def _get_grade_probabilities(finding: Finding) -> dict[Outcome, float]:
    return finding.details.fused.probabilities if isinstance(finding.details, GlaucomaDetails) else {}


def _get_grade_range(finding: Finding) -> tuple[Outcome, ...]:
    return finding.details.grade_range if isinstance(finding.details, GlaucomaDetails) else ()


def format_not_imaged(task: Task) -> tuple[str, str]:
    return NOT_ASSESSED, f"no {_IMAGES[task]} in this exam is marked as this eye"


def format_not_analysed(task: Task) -> tuple[str, str]:
    return NOT_ANALYSED, f"{_UNKNOWN[task]}; {_REVIEW_REQUIRED}"


def format_grade_range(details: GlaucomaDetails) -> str:
    """Format the conformal range, which must not be empty."""
    mildest, worst = GRADES[details.grade_range[0]], GRADES[details.grade_range[-1]]
    grades = mildest if mildest == worst else f'from "{mildest}" to "{worst}"'
    return f"{grades} ({details.range_coverage:.0%} prediction range)"


def format_change(task: Task, before: Finding | None, now: Finding | None) -> str:
    """Describe an eye's change between revisions. `before` or `now` is None for a missing result."""
    was, is_now = (format_result_parts(task, item)[0] if item else NOT_ASSESSED for item in (before, now))
    if was == is_now:
        return f'unchanged, "{is_now}"'
    if before and now and before.outcome is now.outcome:
        return f'same outcome, now "{is_now}"'
    return f'was "{was}", is now "{is_now}"'


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def format_percent(fraction: float) -> str:
    """Never return 0% or 100%, which would imply certainty."""
    return "<1%" if fraction < 0.01 else ">99%" if fraction > 0.99 else f"{fraction:.0%}"


def format_person_name(name: str) -> str:
    """Format each component group of the PN value `name` as "Family, Prefix Given Middle, Suffix"."""
    groups = []
    for group in name.split("="):
        family, given, middle, prefix, *suffixes = [*group.split("^"), "", "", ""]
        parts = (family, " ".join(filter(None, (prefix, given, middle))), *suffixes)
        groups.append(", ".join(filter(None, parts)))
    return " / ".join(filter(None, groups))


def format_date(date: datetime.date) -> str:
    """Use the month's name, which is unambiguous in every locale."""
    return f"{date.day} {_MONTHS[date.month - 1]} {date.year}"


def to_sentence_case(phrase: str) -> str:
    return phrase[:1].upper() + phrase[1:]


def format_sentence(phrase: str) -> str:
    return to_sentence_case(phrase).rstrip(".") + "."


def _format_inputs(finding: Finding) -> str:
    branches = finding.details.branches if isinstance(finding.details, GlaucomaDetails) else {}
    names = [BRANCHES[name] for name in ("fundus", "oct") if branches.get(name)]
    return f" in the {' and '.join(names)}" if names else ""
