"""Coded concepts of a report. The private code values are listed in docs/reports.md and must not change."""

from pydicom.sr.coding import Code

from ophtha_daemon.models.findings import Finding, Outcome, Task
from ophtha_daemon.reports import messages

SCHEME = "99OPHTHA"


def _build_code(value: str, meaning: str) -> Code:
    return Code(value, SCHEME, meaning)


MEASUREMENT_REPORT = Code("126000", "DCM", "Imaging Measurement Report")
OF_INTEREST = Code("113000", "DCM", "Of Interest")
KEY_OBJECT_DESCRIPTION = Code("113012", "DCM", "Key Object Description")
LANGUAGE = Code("121049", "DCM", "Language of Content Item and Descendants")
ENGLISH = Code("en", "RFC5646", "English")
OBSERVER_TYPE = Code("121005", "DCM", "Observer Type")
DEVICE = Code("121007", "DCM", "Device")
DEVICE_UID = Code("121012", "DCM", "Device Observer UID")
DEVICE_NAME = Code("121013", "DCM", "Device Observer Name")
PERSON = Code("121006", "DCM", "Person")
PERSON_NAME = Code("121008", "DCM", "Person Observer Name")
PROCEDURE_REPORTED = Code("121058", "DCM", "Procedure reported")
IMAGING_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
SUMMARY_SECTION = Code("55110-1", "LN", "Conclusions")
IMAGING_MEASUREMENTS = Code("126010", "DCM", "Imaging Measurements")
MEASUREMENT_GROUP = Code("125007", "DCM", "Measurement Group")
TRACKING_IDENTIFIER = Code("112039", "DCM", "Tracking Identifier")
TRACKING_UID = Code("112040", "DCM", "Tracking Unique Identifier")
FINDING = Code("121071", "DCM", "Finding")
FINDING_SITE = Code("363698007", "SCT", "Finding Site")
LATERALITY = Code("272741003", "SCT", "Laterality")
ALGORITHM_NAME = Code("111001", "DCM", "Algorithm Name")
ALGORITHM_PARAMETERS = Code("111002", "DCM", "Algorithm Parameters")
ALGORITHM_VERSION = Code("111003", "DCM", "Algorithm Version")
PROBABILITY = Code("122157", "DCM", "Probability")
SOURCE_OF_MEASUREMENT = Code("121112", "DCM", "Source of Measurement")
COMMENT = Code("121106", "DCM", "Comment")
REPLACED_REPORT = Code("121360", "DCM", "Replaced report")
ADDENDED_REPORT = Code("121361", "DCM", "Addended report")
IMAGE_REGION = Code("111030", "DCM", "Image Region")
AREA = Code("42798000", "SCT", "Area")
DIAMETER = Code("81827009", "SCT", "Diameter")
DERIVATION = Code("121401", "DCM", "Derivation")
MINIMUM = Code("255605001", "SCT", "Minimum")
OPTIC_NERVE_HEAD = Code("81016008", "SCT", "Optic nerve head")
PREVIOUS_FINDINGS = Code("18834-2", "LN", "Previous Findings")
PREVIOUS_FINDING = Code("121069", "DCM", "Previous Finding")
STUDY_DATE = Code("111060", "DCM", "Study Date")
# CID 4281, Optic Disc Key Measurements, which is newer than pydicom's tables.
AREA_RATIO = Code("131256", "DCM", "Cup to disc area ratio")
VCDR = Code("131257", "DCM", "Cup to disc ratio vertical")
RIM_WIDTH = Code("131260", "DCM", "Neuroretinal rim width")

PERCENT = Code("%", "UCUM", "Percent")
WINDOWS = Code("{windows}", "UCUM", "windows")
FRAMES = Code("{frames}", "UCUM", "frames")
IMAGES = Code("{images}", "UCUM", "images")
PIXELS = Code("{pixels}", "UCUM", "pixels")
RANK = Code("{rank}", "UCUM", "rank")
CLOCK_HOUR = Code("{o'clock}", "UCUM", "o'clock")
RATIO = Code("{ratio}", "UCUM", "ratio")
MILLIMETRES = Code("mm", "UCUM", "mm")
MICROMETRES = Code("um", "UCUM", "um")

LATERALITIES = {"R": Code("24028007", "SCT", "Right"), "L": Code("7771000", "SCT", "Left")}
SITES = {Task.GLAUCOMA: Code("81745001", "SCT", "Eye"), Task.FK: Code("28726007", "SCT", "Cornea")}

NOT_ANALYSED = _build_code("NOT-ANALYSED", messages.NOT_ANALYSED)
FLAGGED_FOR = {
    Task.GLAUCOMA: _build_code("FLAG-GLAUCOMA", "Image flagged for review of possible glaucoma"),
    Task.FK: _build_code("FLAG-FILAMENTS", "Frame flagged for possible fungal filaments"),
}
DEMONSTRATION = _build_code("DEMONSTRATION", "Warning")
REVISION = _build_code("REVISION", "What changed")
RESULT = _build_code("VERDICT", "Result")
SIGN_OFF = _build_code("SIGN-OFF", "Signed conclusion")
OTHER_SIGN_OFF = _build_code("OTHER-SIGN-OFF", "Earlier conclusion of another clinician")
COVERAGE = _build_code("SIGNED-BY", "Signed by")
DISAGREEMENT = _build_code("DISAGREEMENT", "Warning")
NEW_FINDING = _build_code("NEW-FINDING", "Warning")
MODEL_RESULT = _build_code("MODEL-RESULT", "Result of the model")
OVERRULED = _build_code("OVERRULED", "Result of the model, overruled by a clinician")
MODEL_OUTCOME = _build_code("MODEL-OUTCOME", "Overruled outcome")
PRIOR_SIGNED = _build_code("PRIOR-SIGNED", "Source of that visit's finding")
INTENDED_USE = _build_code("INTENDED-USE", "Intended use")
MODEL_WARNING = _build_code("CAUTION", "Limit of the model")
REASON = _build_code("REASON", "Reason")
IMAGES_USED = _build_code("IMAGES-USED", "Used")
EXCLUDED = _build_code("LEFT-OUT", "Left out")
GRADE_RANGE = _build_code("GRADE-RANGE", "Plausible grades")
NO_EVIDENCE = _build_code("NO-EVIDENCE", "Missing input")
CONFLICT = _build_code("CONFLICT", "Conflict between sources")
EXAM_SCORE = _build_code("EXAM-SCORE", "Highest score that neighbouring frames bear out")
POSITIVE_WINDOWS = _build_code("WINDOWS-POSITIVE", "Suspicious windows")
REQUIRED_WINDOWS = _build_code("WINDOWS-NEEDED", "Windows needed for a positive result (sigma)")
WINDOW_LENGTH = _build_code("WINDOW-LENGTH", "Length of a window")
INPUT_COUNT = _build_code("INPUT-COUNT", "Input images")
FLAG_RANK = _build_code("FLAG-RANK", "Rank among flagged images")
LABEL_POSITION = _build_code("LABEL-POSITION", "Position of the label, not a finding")
ANNOTATION_UID = _build_code("ANNOTATION-UID", "UID of this group in this document")
OTHER_PHOTOGRAPH = _build_code("OTHER-PHOTOGRAPH", "Disc measured in another photograph of this eye")
DISC_OUTLINE = _build_code("DISC-OUTLINE", "Outline of the optic disc")
CUP_OUTLINE = _build_code("CUP-OUTLINE", "Outline of the optic cup")
VCDR_LOW = _build_code("VCDR-LOW", "Vertical cup-to-disc ratio, lower limit of the 95% interval")
VCDR_HIGH = _build_code("VCDR-HIGH", "Vertical cup-to-disc ratio, upper limit of the 95% interval")
VCDR_ASYMMETRY = _build_code("VCDR-ASYMMETRY", "Vertical cup-to-disc ratio, right eye minus left eye")
RIM_RATIO = _build_code("RIM-RATIO", "Narrowest rim to vertical disc diameter ratio")
RIM_CLOCK_HOUR = _build_code("RIM-CLOCK-HOUR", "Position of the narrowest rim in the photograph")
TREND = _build_code("TREND", "Earlier visits")
PRIOR_VCDR = _build_code("PRIOR-VCDR", "Vertical cup-to-disc ratio at that visit")
PRIOR_FLAGGED = _build_code("PRIOR-FLAGGED", "Frames flagged at that visit")
VCDR_CHANGE = _build_code("VCDR-CHANGE", "Vertical cup-to-disc ratio, this visit minus that visit")
COMPARISON = _build_code("COMPARISON", "Comparison with this visit")
INCOMPARABLE_REASON = _build_code("COMPARISON-LIMIT", "Why the visits cannot be compared")
CHANGED = _build_code("CHANGED", "Difference exceeds the measured repeatability")
NOT_CHANGED = _build_code("NOT-CHANGED", "Difference is within the measured repeatability")
NOT_COMPARABLE = _build_code("NOT-COMPARABLE", "The visits cannot be compared")


def build_outcome_code(finding: Finding) -> Code:
    """Encode the outcome as one value: some viewers show "Glaucoma" qualified by "Absent" as positive."""
    return _build_code(finding.outcome.upper(), messages.format_headline(finding))


def build_signed_outcome_code(outcome: Outcome) -> Code:
    return _build_code(outcome.upper(), messages.SIGNED_HEADLINES[outcome])


def build_prior_outcome_code(outcome: Outcome) -> Code:
    return _build_code(outcome.upper(), messages.to_sentence_case(messages.SHORT_OUTCOMES[outcome]))


def build_probability_code(source: str, source_name: str, grade: Outcome) -> Code:
    return _build_code(f"{source}-{grade}".upper(), f"{source_name}: probability of {messages.GRADES[grade]}")


def build_uncertainty_code(source: str, source_name: str) -> Code:
    return _build_code(f"{source}-U".upper(), f"{source_name}: uncertainty")
