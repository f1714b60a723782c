"""What the reviews of one eye amount to. No function here queries the database."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.store.tables import Review, ReviewPurpose

ImageIdsByEye = Mapping[str, Collection[int]]

_OUTCOMES_BY_SEVERITY = (
    *(Outcome.NONE, Outcome.NEGATIVE, Outcome.UNGRADABLE),
    *(Outcome.EARLY, Outcome.GLAUCOMA, Outcome.ADVANCED, Outcome.POSITIVE),
)


@dataclass(frozen=True)
class EyeReviews:
    image_ids: frozenset[int]
    """The eye's current images."""
    reviews: Sequence[Review]
    """The valid reviews, oldest first."""

    @property
    def clinical_reviews(self) -> list[Review]:
        return [review for review in self.reviews if review.purpose == ReviewPurpose.CLINICAL]

    @property
    def is_disputed(self) -> bool:
        """Whether two authors contradict each other, for any purpose."""
        return has_conflict(self.reviews)

    @property
    def is_labelled(self) -> bool:
        return any(map(self.is_covered_by, self.reviews))

    @property
    def has_unseen_finding(self) -> bool:
        """Whether a label found disease after the clinical reviews, none of which did."""
        last_id = max((review.id for review in self.clinical_reviews), default=0)
        is_known = any(review.outcome.is_diseased for review in self.clinical_reviews)
        return not is_known and any(row.outcome.is_diseased and row.id > last_id for row in self.reviews)

    @property
    def reference_reviews(self) -> Sequence[Review]:
        """The reviews that decide the eye's label: the clinical ones, or the labels if there is none."""
        return self.clinical_reviews or self.reviews

    def is_covered_by(self, review: Review) -> bool:
        return self.image_ids.issubset(review.image_ids)

    def list_acknowledging(self, result: Outcome | None) -> list[Review]:
        """Return the clinical reviews of all images whose authors saw `result`, unless it is healthy."""
        is_harmless = result is None or result.is_healthy
        return [
            review
            for review in ([] if self.has_unseen_finding else self.clinical_reviews)
            if self.is_covered_by(review) and (is_harmless or review.displayed_outcome == result)
        ]

    def select_headline(self, result: Outcome | None) -> Review | None:
        """Return the review to display ahead of the model's `result`. A finding always qualifies."""
        candidates = (
            [review for review in self.clinical_reviews if review.outcome.is_diseased]
            or self.list_acknowledging(result)
            or [review for review in self.reviews if review.outcome.is_diseased]
            or [review for review in self.reviews if result is None and self.is_covered_by(review)]
        )
        return max(
            candidates, key=lambda row: (_OUTCOMES_BY_SEVERITY.index(row.outcome), row.id), default=None
        )


def group_valid_reviews(reviews: Iterable[Review], ids_by_eye: ImageIdsByEye) -> dict[str, EyeReviews]:
    """Group one exam's `reviews` by eye key, omitting superseded ones and those with a withdrawn image."""
    exam_image_ids = set[int]().union(*ids_by_eye.values())
    groups: dict[str, list[Review]] = {eye_key: [] for eye_key in ids_by_eye}
    for review in reviews:
        if review.is_current and exam_image_ids.issuperset(review.image_ids):
            groups.setdefault(locate_review(review, ids_by_eye), []).append(review)
    return {key: EyeReviews(frozenset(ids_by_eye.get(key, ())), rows) for key, rows in groups.items()}


def locate_review(review: Review, ids_by_eye: ImageIdsByEye) -> str:
    """Return the current eye key of `review`. It follows its images if all of them moved to one eye."""
    image_ids = set(review.image_ids)
    return next((key for key, ids in ids_by_eye.items() if image_ids.issubset(ids)), review.eye_key)


def list_own_reviews(
    reviews: Iterable[Review], ids_by_eye: ImageIdsByEye, eye_key: str, author: str, purpose: ReviewPurpose
) -> list[Review]:
    """Return the reviews that a new review of `eye_key` by `author` for `purpose` supersedes."""
    own = (row for row in reviews if row.is_current and (row.author, row.purpose) == (author, purpose))
    return [review for review in own if locate_review(review, ids_by_eye) == eye_key]


def select_label_review(reviews: Sequence[Review]) -> Review | None:
    """Return the most informative of `reviews`, or None if there is none or they conflict."""

    def get_rank(review: Review) -> tuple[bool, int, bool, int]:
        is_staged = review.outcome is not Outcome.GLAUCOMA
        return review.outcome.is_diseased, len(review.image_ids), is_staged, review.id

    return None if has_conflict(reviews) else max(reviews, key=get_rank, default=None)


def has_conflict(reviews: Iterable[Review]) -> bool:
    pairs = combinations(sorted(reviews, key=lambda review: len(review.image_ids)), 2)
    return any(first.author != second.author and _is_conflict(first, second) for first, second in pairs)


def _is_conflict(narrower: Review, wider: Review) -> bool:
    """A finding that may lie in images which `narrower` does not cover is no contradiction of it."""
    outcomes, image_ids = {narrower.outcome, wider.outcome}, set(narrower.image_ids)
    is_stage_unknown = Outcome.GLAUCOMA in outcomes and all(outcome.is_diseased for outcome in outcomes)
    if len(outcomes) == 1 or is_stage_unknown or image_ids.isdisjoint(wider.image_ids):
        return False
    is_marked = any(image_id in image_ids for image_id, _ in wider.marked_frames)
    return narrower.outcome.is_diseased or image_ids.issuperset(wider.image_ids) or is_marked
