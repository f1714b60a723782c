"""The view model of each eye on the exam page. Only data passed in here can reach the browser."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ophtha_daemon.console.exam.model_result import ModelResult
from ophtha_daemon.console.exam.review_views import ExamReviews, ReviewView
from ophtha_daemon.console.exam.saliency import find_saliency_indices
from ophtha_daemon.console.exam.stacks import Stack, build_stacks
from ophtha_daemon.core.results import ImageReference
from ophtha_daemon.core.sign_offs import SignedEye, SignOff
from ophtha_daemon.models.findings import Finding, KeratitisDetails, Modality, Outcome, Task
from ophtha_daemon.models.glaucoma.labels import can_agree
from ophtha_daemon.reports import messages
from ophtha_daemon.reports.referenced_images import ReportEvidence
from ophtha_daemon.reports.scores import filter_details
from ophtha_daemon.reports.summary import EyeSummary, Severity
from ophtha_daemon.store import reviews
from ophtha_daemon.store.eye_results import get_eye_key
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Instance, Review, ReviewPurpose


@dataclass(frozen=True)
class EyeView:
    task: Task
    eye_key: str
    name: str
    image_ids: list[int]
    removed_count: int
    """The number of images whose spool file no longer exists."""
    stacks: list[Stack]
    summary: EyeSummary | None
    reviews: ReviewView
    sign_offs: Sequence[SignOff]
    """The exam's current sign-offs, newest first."""

    @property
    def finding(self) -> Finding | None:
        return self.summary.result.finding if self.summary and self.summary.result else None

    @property
    def can_be_reviewed(self) -> bool:
        return self.removed_count < len(self.image_ids)

    @property
    def signed_eyes(self) -> list[tuple[SignOff, SignedEye]]:
        pairs = ((sign_off, eye) for sign_off in self.sign_offs for eye in sign_off.eyes)
        return [
            (sign_off, eye) for sign_off, eye in pairs if not set(eye.image_ids).isdisjoint(self.image_ids)
        ]

    def is_repeated_by_sign_off(self, review: Review) -> bool:
        """Whether a signed conclusion states all that `review` does, so that the page can omit it."""
        statement = (review.author, review.outcome, tuple(review.image_ids))
        signed = [(sign_off.account, eye.outcome, eye.image_ids) for sign_off, eye in self.signed_eyes]
        has_details = review.note or review.marked_frames or review.purpose is ReviewPurpose.LABELLING
        return statement in signed and not has_details

    def format_image_count(self, image_ids: Collection[int]) -> str:
        """Return, for example, "60 frames" if `image_ids` are all of the eye's, or else "40 of 60 frames"."""
        selected_ids = set(image_ids)
        frame_ids = [
            frame[0] for stack in self.stacks if stack.modality is Modality.IVCM for frame in stack.frames
        ]
        items, noun = (frame_ids, "frame") if frame_ids else (self.image_ids, "image")
        count = sum(image_id in selected_ids for image_id in items)
        return f"{count} of " * (count < len(items)) + messages.format_count(len(items), noun)

    @property
    def confirmable_outcome(self) -> Outcome | None:
        """The outcome for the Agree button. None if it is indeterminate or does not cover all images."""
        if any(None in stack.image_indices for stack in self.stacks):
            return None
        outcome = self.finding and self.finding.outcome
        return outcome if outcome in reviews.OUTCOMES[self.task] else None

    @property
    def grades(self) -> list[Outcome]:
        opinions = filter(None, (source.opinion for source in self.summary.sources)) if self.summary else ()
        return list(dict.fromkeys(grade for opinion in opinions for grade in opinion.probabilities))

    def is_discordant(self, outcome: Outcome) -> bool:
        if self.finding is None:
            return False
        reported = self.finding.outcome
        is_comparable = reported.is_definite and outcome.is_definite
        return not (can_agree(outcome, reported) if is_comparable else outcome is reported)

    @property
    def initial_stack_index(self) -> int:
        """The stack of the most suspicious photograph, or else the first stack that the result used."""
        if not self.finding:
            return 0
        first_indices = [stack.image_indices[0] for stack in self.stacks]
        photographs = [stack.image_indices[0] for stack in self.stacks if stack.modality is Modality.FUNDUS]
        suspicious = [flag.image_index for flag in self.finding.flagged if flag.image_index in photographs]
        candidates = [index for index in (*suspicious, *self.finding.used) if index in first_indices]
        return first_indices.index(candidates[0]) if candidates else 0

    @property
    def measured_stack_index(self) -> int | None:
        """The stack of the photograph that the eye's measurements come from."""
        if not (self.finding and self.finding.measurements):
            return None
        image_indices = [self.finding.measurements[0].image_index]
        return next((i for i, stack in enumerate(self.stacks) if stack.image_indices == image_indices), None)

    @property
    def has_outlines(self) -> bool:
        return bool(self.finding and _collect_outlines(self.finding))

    @property
    def overriding_review(self) -> Review | None:
        """The review that is displayed above the result, because it differs from it or there is none."""
        review = self.reviews.headline
        return review if review and (not self.finding or self.is_discordant(review.outcome)) else None

    @property
    def severity(self) -> Severity | None:
        if self.overriding_review:
            return Severity.from_outcome(self.overriding_review.outcome)
        return self.summary.severity if self.summary else None

    def to_json(self) -> dict[str, Any]:
        own, visible = self.reviews.own, self.reviews.visible
        others = [row for row in self.reviews.valid.reviews if row is not own and row in visible]
        saved = own if own in visible else None
        signed_ids = {image_id for sign_off in self.sign_offs for image_id in sign_off.image_ids}
        return {
            "side": self.eye_key,
            "name": self.name,
            "imageIds": self.image_ids,
            "replaces": own and own.id,
            "result": self.reviews.result,
            "saved": saved and {"outcome": saved.outcome, "imageIds": saved.image_ids, "note": saved.note},
            "marked": saved.marked_frames if saved else [],
            "otherMarks": [[row.author, row.marked_frames] for row in others if row.marked_frames],
            "unsignedIds": [i for i in self.image_ids if i not in signed_ids] if signed_ids else [],
            "needsReview": self.can_be_reviewed and self.reviews.needs_review,
            "firstStack": self.initial_stack_index,
            "measuredStack": self.measured_stack_index,
            "stacks": [
                {"name": stack.name, "modality": stack.modality, "slides": stack.frames}
                | (_build_annotations(stack, self.finding) if self.finding else {})
                for stack in self.stacks
            ],
        }


def build_eye_views(
    home: Home,
    task: Task,
    instances: Sequence[Instance],
    evidence: ReportEvidence,
    model_result: ModelResult | None,
    exam_reviews: ExamReviews,
    sign_offs: Sequence[SignOff],
) -> list[EyeView]:
    """Return the right eye and the left, even without images, then each series with no stated eye."""
    keys = {
        row.sop_instance_uid: get_eye_key(row.eye, row.series_uid, row.contradicted_eye) for row in instances
    }
    summaries = {
        key: summary
        for key, summary in (model_result.summaries.items() if model_result else ())
        # Drop a result if a changed route has since assigned any of its images to another eye.
        if not summary.result
        or all(keys[sources[0].sop_instance_uid] == key for sources in summary.result.sources)
    }
    views = []
    for key in dict.fromkeys(("R", "L", *summaries, *keys.values())):
        members = [instance for instance in instances if keys[instance.sop_instance_uid] == key]
        summary = summaries.get(key)
        if members and summary and not summary.result:  # The eye's first image arrived after the report.
            summary = None
        name = format_eye_key(key)
        if key not in ("R", "L"):
            name += f" ({evidence.format_series(ImageReference(members[0].sop_instance_uid))})"
        view = EyeView(
            task=task,
            eye_key=key,
            name=name,
            image_ids=[instance.id for instance in members],
            removed_count=sum(not home.spool.has_file(instance.file) for instance in members),
            stacks=build_stacks(home, members, summary.result if summary else None),
            summary=summary,
            reviews=exam_reviews.build_view(key),
            sign_offs=sign_offs,
        )
        views.append(view)
    return views


def format_eye_key(eye_key: str) -> str:
    return messages.get_eye_name("R" if eye_key == "R" else "L" if eye_key == "L" else None)


def _collect_outlines(finding: Finding) -> dict[int, list[dict[str, Any]]]:
    """Return the outlines by image index, each with its CSS class. A disc precedes its cup."""
    outlines = {
        flag.image_index: [{"className": "region-outline", "points": region} for region in flag.regions]
        for flag in finding.flagged
        if flag.regions
    }
    for disc in finding.measurements:
        outlines[disc.image_index] = [
            {"className": "disc-outline", "points": disc.disc_outline},
            {"className": "cup-outline", "points": disc.cup_outline},
        ]
    return outlines


def _build_annotations(stack: Stack, finding: Finding) -> dict[str, Any]:
    """Return the flags, outlines, heat map availability, rejections and scores, by position in `stack`."""
    positions = {index: position for position, index in reversed(list(enumerate(stack.image_indices)))}
    saliency_indices = find_saliency_indices(finding) if stack.modality is not Modality.OCT else set()
    flagged_indices = [flag.image_index for flag in finding.flagged]
    annotations: dict[str, Any] = {
        "flagged": sorted(positions[index] for index in flagged_indices if index in positions),
        "explained": [position for index, position in positions.items() if index in saliency_indices],
        "outlines": {
            positions[i]: items for i, items in _collect_outlines(finding).items() if i in positions
        },
        "leftOut": {
            position: finding.rejected[index] if index is not None else "it came after the report"
            for position, index in enumerate(stack.image_indices)
            if index is None or index in finding.rejected
        },
    }
    if isinstance(details := filter_details(finding), KeratitisDetails):
        scores = [None if index is None else details.frame_scores[index] for index in stack.image_indices]
        annotations["scores"] = [score and round(score, 3) for score in scores]
        annotations["percents"] = [score is not None and messages.format_percent(score) for score in scores]
    return annotations
