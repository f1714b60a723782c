"""The reviews of each eye, as one user sees them on the exam page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.store import review_rules
from ophtha_daemon.store.tables import Review, ReviewPurpose


@dataclass(frozen=True)
class ReviewView:
    valid: review_rules.EyeReviews
    history: list[Review]
    """Superseded and invalid reviews, newest first."""
    visible: list[Review]
    """The reviews whose content may be displayed. Of the others, only the author and time are."""
    own: Review | None
    """The review that the user's next one supersedes."""
    headline: Review | None
    is_disputed: bool
    needs_review: bool
    result: Outcome | None
    """The outcome that a review from this page acknowledges."""


@dataclass(frozen=True)
class ExamReviews:
    reviews: Sequence[Review]
    ids_by_eye: review_rules.ImageIdsByEye
    results: Mapping[str, Outcome]
    """Empty on a blind page."""
    user_name: str
    purpose: ReviewPurpose
    is_blind: bool

    def build_view(self, eye_key: str) -> ReviewView:
        ids_by_eye, result = self.ids_by_eye, self.results.get(eye_key)
        located = [row for row in self.reviews if review_rules.locate_review(row, ids_by_eye) == eye_key]
        groups = review_rules.group_valid_reviews(located, ids_by_eye)
        valid = groups.get(eye_key, review_rules.EyeReviews(frozenset(), ()))
        own = review_rules.list_own_reviews(located, ids_by_eye, eye_key, self.user_name, self.purpose)
        exam_image_ids = set[int]().union(*ids_by_eye.values())
        # A withdrawn image may be another patient's.
        visible = [row for row in located if exam_image_ids.issuperset(row.image_ids)]
        if self.is_blind:  # Any other review may repeat the model's result, and would bias a second opinion.
            visible = [row for row in visible if row.author == self.user_name and row.is_blind]
        is_clinical = self.purpose is ReviewPurpose.CLINICAL
        return ReviewView(
            valid=valid,
            history=[row for row in reversed(located) if row not in valid.reviews],
            visible=visible,
            own=own[-1] if own else None,
            headline=None if self.is_blind else valid.select_headline(result),
            is_disputed=valid.is_disputed and not self.is_blind,
            needs_review=not (valid.list_acknowledging(result) if is_clinical else valid.is_labelled),
            result=result,
        )
