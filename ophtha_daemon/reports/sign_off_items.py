"""The SR's attributes and content items that name a signer."""

from collections.abc import Iterator

from pydicom import Dataset

from ophtha_daemon.core.sign_offs import SignOff
from ophtha_daemon.reports import codes
from ophtha_daemon.reports import content_items as items
from ophtha_daemon.reports.content_items import CONTEXT
from ophtha_daemon.reports.references import set_unvalidated
from ophtha_daemon.reports.sign_off_summary import SignOffSummary
from ophtha_daemon.reports.study import StudyContext

_UNKNOWN_ORGANISATION = "Not recorded"


def build_verifying_observer(sign_off: SignOff, organisation: str, study: StudyContext) -> Dataset:
    """VerifyingOrganization is required, so an empty `organisation` falls back to the study's institution."""
    observer = Dataset()
    set_unvalidated(observer, "VerifyingObserverName", sign_off.signer_name)
    observer.VerifyingObserverIdentificationCodeSequence = []
    observer.VerifyingOrganization = (
        organisation or study.attributes["InstitutionName"] or _UNKNOWN_ORGANISATION
    )
    observer.VerificationDateTime = f"{sign_off.signed_at.astimezone(study.time_zone):%Y%m%d%H%M%S%z}"
    return observer


def iter_signer_items(sign_off: SignOff) -> Iterator[Dataset]:
    """Yield the person observer context (TID 1003), which replaces the device observer of the root."""
    yield items.build_code(codes.OBSERVER_TYPE, codes.PERSON, CONTEXT)
    name = Dataset()  # highdicom's `PnameContentItem` logs a warning for a name without a caret.
    name.RelationshipType, name.ValueType = CONTEXT, "PNAME"
    name.ConceptNameCodeSequence = [items.get_concept(codes.PERSON_NAME)]
    set_unvalidated(name, "PersonName", sign_off.signer_name)
    yield name


def build_sign_off_section(summary: SignOffSummary, *, is_newest: bool) -> Dataset:
    """Only the newest sign-off has `codes.RESULT` items, so that a search by code finds one per eye."""
    section, concept = (codes.SIGN_OFF, codes.RESULT) if is_newest else (codes.OTHER_SIGN_OFF, codes.COMMENT)
    children = [
        *iter_signer_items(summary.sign_off),
        items.build_text(codes.COVERAGE, f"{summary.attribution}. {summary.coverage}"),
        *(items.build_text(concept, conclusion.text) for conclusion in summary.conclusions),
    ]
    return items.build_container(section, children)
