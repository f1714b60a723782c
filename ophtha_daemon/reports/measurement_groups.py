"""The measurement groups (TID 1501) of the structured report.

OHIF displays a group only as an annotation of one image, and labels it with its first five Comment and NUM
items. Every group therefore has coordinates on one image, and starts with comments that state its result.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from ophtha_daemon.core.results import Eye, EyeResult, ImageReference
from ophtha_daemon.models.findings import DiscMeasurements, Outcome
from ophtha_daemon.reports import codes, messages
from ophtha_daemon.reports import content_items as items
from ophtha_daemon.reports.content_items import CONTEXT, MODIFIER
from ophtha_daemon.reports.measurement_items import (
    AnnotatedImage,
    build_prior,
    build_region_area,
    iter_disc_items,
)
from ophtha_daemon.reports.measurement_messages import format_vcdr
from ophtha_daemon.reports.sign_off_items import iter_signer_items
from ophtha_daemon.reports.summary import EyeSummary, Source, Summary

# As fractions of the image's height. They differ, because one image can have a group of every type.
_RESULT_LABEL_TOP, _SECONDARY_LABEL_TOP, _PHOTOGRAPH_LABEL_TOP, _FLAG_LABEL_TOP = 0, 0.28, 0.55, 0.75
_Items = Iterator[Dataset]


class _Group(NamedTuple):
    name: str
    eye: Eye | None
    finding: Code
    image: AnnotatedImage | None
    content: Iterable[Dataset]
    tracking_uid: str | None = None


def build_groups(summary: Summary, study_uid: str) -> list[Dataset]:
    """Groups on images of `study_uid` are first: a viewer opens the first, and loads only that study."""
    groups = [
        *_iter_signed_groups(summary, study_uid),
        *(group for eye in summary.eyes for group in _iter_groups(summary, eye, study_uid)),
    ]
    groups.sort(key=lambda group: not (group.image and group.image.instance.study_uid == study_uid))
    return [_build_container(summary, group) for group in groups]


def iter_image_items(summary: Summary, name: Code | None, images: Sequence[ImageReference]) -> _Items:
    for image in images:
        if instance := summary.evidence.instances.get(image.sop_instance_uid):
            yield items.build_image(name, instance.to_dataset(), image.frame)


def _select_image(
    summary: Summary, study_uid: str, references: Iterable[ImageReference]
) -> AnnotatedImage | None:
    """Return the first of `references` that can be cited, preferably in the study `study_uid`."""
    instances = summary.evidence.instances
    cited = (item for item in references if item.sop_instance_uid in instances)
    best = min(cited, key=lambda item: instances[item.sop_instance_uid].study_uid != study_uid, default=None)
    return AnnotatedImage.from_reference(summary.evidence, best) if best else None


def _iter_signed_groups(summary: Summary, study_uid: str) -> Iterator[_Group]:
    """Yield a group for each conclusion of the newest sign-off."""
    for sign_off in summary.sign_offs[:1]:
        for conclusion in sign_off.conclusions:
            image, signed = _select_image(summary, study_uid, conclusion.images), conclusion.signed
            count = items.build_number(codes.INPUT_COUNT, len(signed.image_ids), codes.IMAGES)
            lines = [f"{conclusion.label}: {conclusion.headline}", f"Signed by {sign_off.attribution}"]
            lines += filter(None, (sign_off.coverage, summary.new_finding and messages.SEE_NEW_FINDING))
            content = [
                *iter_signer_items(sign_off.sign_off),
                *_iter_comments(summary, *lines),
                _add_label_position(count, image, _RESULT_LABEL_TOP),
            ]
            finding = codes.build_signed_outcome_code(signed.outcome)
            yield _Group(f"{conclusion.label}: signed conclusion", signed.eye, finding, image, content)


def _iter_groups(summary: Summary, eye: EyeSummary, study_uid: str) -> Iterator[_Group]:
    """Yield the group of `eye`, then those of its images. An eye without images has none."""
    select_image = partial(_select_image, summary, study_uid)
    if eye.is_failure and not eye.is_overruled:
        image = select_image(map(ImageReference, summary.evidence.instances))
        yield _Group(eye.label, None, codes.NOT_ANALYSED, image, _iter_eye_items(summary, eye, image))
    if not (result := eye.result):
        return
    finding = result.finding
    indices = [disc.image_index for disc in finding.measurements[:1]] + [
        flag.image_index for flag in eye.flagged
    ]
    indices += [*finding.used, *range(len(result.sources))]
    image = select_image(reference for index in indices for reference in result.sources[index])
    code = codes.OVERRULED if eye.is_overruled else codes.build_outcome_code(finding)
    yield _Group(eye.label, result.eye, code, image, _iter_eye_items(summary, eye, image), eye.tracking_uid)
    for index, flagged in enumerate(eye.key_images):
        image, code = select_image(flagged.references), codes.FLAGGED_FOR[summary.report.task]
        content = _iter_flag_items(summary, eye, index, image)
        yield _Group(f"{eye.label}: {flagged.location}", result.eye, code, image, content)
    for disc in finding.measurements[1:]:
        references = result.sources[disc.image_index]
        image, location = select_image(references), summary.evidence.format_location(references)
        content = _iter_photograph_items(summary, result, disc, image)
        yield _Group(f"{eye.label}: disc in {location}", result.eye, codes.OTHER_PHOTOGRAPH, image, content)


def _build_container(summary: Summary, group: _Group) -> Dataset:
    site = items.build_code(codes.FINDING_SITE, codes.SITES[summary.report.task], MODIFIER)
    if group.eye:
        items.set_children(
            site, [items.build_code(codes.LATERALITY, codes.LATERALITIES[group.eye], MODIFIER)]
        )
    heading = [
        items.build_text(codes.TRACKING_IDENTIFIER, group.name, CONTEXT),
        items.build_uid(codes.TRACKING_UID, group.tracking_uid or generate_uid(prefix=None)),
        items.build_code(codes.FINDING, group.finding),
    ]
    if group.tracking_uid:
        # OHIF identifies an annotation by the group's first UID. If that were the Tracking UID, which
        # revisions share, it would label one revision with the result of another.
        heading.insert(1, items.build_uid(codes.ANNOTATION_UID, generate_uid(prefix=None)))
    return items.build_container(codes.MEASUREMENT_GROUP, [*heading, site, *group.content], template="1501")


def _iter_eye_items(summary: Summary, eye: EyeSummary, image: AnnotatedImage | None) -> _Items:
    name, version, parameters = summary.algorithm
    yield items.build_text(codes.ALGORITHM_NAME, name, MODIFIER)
    yield items.build_text(codes.ALGORITHM_VERSION, version, MODIFIER)
    yield from (items.build_text(codes.ALGORITHM_PARAMETERS, text, MODIFIER) for text in parameters)
    lines = [
        f"{'Model. ' * bool(summary.sign_offs)}{eye.label}: {eye.headline}",
        messages.to_sentence_case(eye.limits),
        messages.SEE_SIGNED_PDF if summary.report.is_verified else messages.SEE_PDF,
    ]
    if eye.disc:
        lines.insert(2, f"{codes.VCDR.meaning} {format_vcdr(eye.disc.vcdr)}")
    yield from _iter_comments(summary, *lines)
    if eye.is_overruled and eye.result:
        yield items.build_code(codes.MODEL_OUTCOME, codes.build_outcome_code(eye.result.finding))
    yield from (items.build_text(codes.REASON, messages.format_sentence(text)) for text in eye.reasons)
    yield from (items.build_text(*statement) for statement in eye.statements)
    if eye.outcome is Outcome.INDETERMINATE and eye.measurements:
        yield items.build_text(codes.COMMENT, messages.NOT_A_GRADE)
    count = len(eye.result.sources if eye.result else summary.report.evidence)
    top = _SECONDARY_LABEL_TOP if summary.sign_offs else _RESULT_LABEL_TOP
    yield _add_label_position(items.build_number(codes.INPUT_COUNT, count, codes.IMAGES), image, top)
    if eye.result and eye.disc:
        yield from _iter_disc_items(summary, eye.result, eye.disc, image)
        if eye.result.eye and summary.vcdr_asymmetry is not None:
            yield items.build_number(codes.VCDR_ASYMMETRY, summary.vcdr_asymmetry, codes.RATIO)
    for source in eye.sources:
        yield from _iter_opinion_items(source)
    yield from (items.build_number(*measurement) for measurement in eye.measurements)
    if eye.trend:
        yield items.build_text(codes.TREND, eye.trend)
    yield from (build_prior(summary.report.task, prior) for prior in eye.priors)


def _iter_flag_items(summary: Summary, eye: EyeSummary, index: int, image: AnnotatedImage | None) -> _Items:
    flagged = eye.flagged[index]
    yield from _iter_comments(summary, f"{eye.label}: {codes.FLAGGED_FOR[summary.report.task].meaning}")
    if flagged.score is not None:
        yield items.build_number(codes.PROBABILITY, flagged.score)
    yield _add_label_position(
        items.build_number(codes.FLAG_RANK, index + 1, codes.RANK), image, _FLAG_LABEL_TOP
    )
    if image:
        yield from (build_region_area(outline, image) for outline in flagged.regions)
    yield from iter_image_items(summary, codes.SOURCE_OF_MEASUREMENT, flagged.references)


def _iter_photograph_items(
    summary: Summary, result: EyeResult, disc: DiscMeasurements, image: AnnotatedImage | None
) -> _Items:
    yield from _iter_comments(summary, codes.OTHER_PHOTOGRAPH.meaning)
    yield _add_label_position(
        items.build_number(codes.INPUT_COUNT, 1, codes.IMAGES), image, _PHOTOGRAPH_LABEL_TOP
    )
    yield from _iter_disc_items(summary, result, disc, image)


def _iter_disc_items(
    summary: Summary, result: EyeResult, disc: DiscMeasurements, image: AnnotatedImage | None
) -> _Items:
    """Omit the outlines if `image` is not their photograph, because OHIF would draw them on `image`."""
    references = result.sources[disc.image_index]
    yield from iter_disc_items(disc, image if image and image.reference in references else None)
    yield from iter_image_items(summary, codes.SOURCE_OF_MEASUREMENT, references)


def _iter_comments(summary: Summary, first_line: str, *lines: str) -> _Items:
    """Name the revision, because OHIF keeps the previous report's label until it redraws the viewport."""
    prefix = "DEMONSTRATION ONLY. " if summary.is_demonstration else ""
    prefix += f"Revision {summary.report.revision}. "
    return (items.build_text(codes.COMMENT, line) for line in (prefix + first_line, *lines))


def _add_label_position(number: Dataset, image: AnnotatedImage | None, top: float) -> Dataset:
    return items.set_children(number, [image.build_label_position(top)] if image else [])


def _iter_opinion_items(source: Source) -> _Items:
    key, name, opinion = source
    if opinion is None:
        yield items.build_text(codes.NO_EVIDENCE, f"{name} {messages.NO_INPUT}.")
        return
    for grade, probability in opinion.probabilities.items():
        yield items.build_number(codes.build_probability_code(key, name, grade), probability)
    yield items.build_number(codes.build_uncertainty_code(key, name), opinion.uncertainty)
