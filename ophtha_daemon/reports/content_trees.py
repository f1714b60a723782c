"""The content of the structured report (TID 1500) and of the key object selection (TID 2010)."""

from collections.abc import Iterable, Sequence

from highdicom import sr
from pydicom import Dataset

from ophtha_daemon.core.results import MANUFACTURER, ImageReference
from ophtha_daemon.reports import codes, messages
from ophtha_daemon.reports import content_items as items
from ophtha_daemon.reports.content_items import CONTEXT, MODIFIER
from ophtha_daemon.reports.measurement_groups import build_groups, iter_image_items
from ophtha_daemon.reports.sign_off_items import build_sign_off_section
from ophtha_daemon.reports.summary import Summary

_DEVICE_UID = "2.25.217431905824066152797140369028571139463"
_Items = Iterable[Dataset]


def build_report_content(summary: Summary, study_uid: str) -> Dataset:
    """TID 1500 is extensible and unordered, so the conclusions can precede the measurements."""
    children = [
        items.build_code(codes.LANGUAGE, codes.ENGLISH, MODIFIER),
        *_iter_observer_items(),
        items.build_code(codes.PROCEDURE_REPORTED, codes.IMAGING_PROCEDURE, MODIFIER),
        items.build_container(codes.SUMMARY_SECTION, _iter_summary_items(summary)),
        items.build_container(codes.IMAGING_MEASUREMENTS, build_groups(summary, study_uid)),
    ]
    return items.set_children(sr.ContainerContentItem(codes.MEASUREMENT_REPORT, False, "1500"), children)


def build_key_object_content(summary: Summary, images: Sequence[ImageReference]) -> Dataset:
    lines = [messages.DEMONSTRATION] if summary.is_demonstration else []
    for sign_off in summary.sign_offs[:1]:
        lines += [f"Signed by {sign_off.attribution}.", sign_off.coverage]
        lines += (conclusion.text for conclusion in sign_off.conclusions)
    prefix = "Result of the model. " if summary.sign_offs else ""
    lines += filter(None, (summary.new_finding, *summary.changes[:1]))
    lines += (prefix + eye.text for eye in summary.eyes if eye.key_images)
    lines.append(messages.SIGNED_USE if summary.report.is_verified else messages.INTENDED_USE)
    description = items.build_text(codes.KEY_OBJECT_DESCRIPTION, " ".join(lines))
    children = [*_iter_observer_items(), description, *iter_image_items(summary, None, images)]
    return items.set_children(sr.ContainerContentItem(codes.OF_INTEREST, False, "2010"), children)


def _iter_observer_items() -> _Items:
    yield items.build_code(codes.OBSERVER_TYPE, codes.DEVICE, CONTEXT)
    yield items.build_uid(codes.DEVICE_UID, _DEVICE_UID)
    yield items.build_text(codes.DEVICE_NAME, MANUFACTURER, CONTEXT)


def _iter_summary_items(summary: Summary) -> _Items:
    if summary.is_demonstration:
        yield items.build_text(codes.DEMONSTRATION, messages.DEMONSTRATION)
    for index, sign_off in enumerate(summary.sign_offs):
        yield build_sign_off_section(sign_off, is_newest=index == 0)
    if summary.disagreement:
        yield items.build_text(codes.DISAGREEMENT, summary.disagreement)
    if summary.new_finding:
        yield items.build_text(codes.NEW_FINDING, summary.new_finding)
    if summary.changes:
        yield items.build_text(codes.REVISION, " ".join(summary.changes))
    for eye in summary.eyes:
        is_secondary = eye.signed or (eye.is_failure and summary.sign_offs)
        yield items.build_text(codes.MODEL_RESULT if is_secondary else codes.RESULT, eye.text)
    yield from (items.build_text(*remark) for remark in summary.remarks)
