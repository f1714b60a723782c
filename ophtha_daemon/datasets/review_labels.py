"""Labels from console reviews, with their patients and validity. Reads only the database."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ophtha_daemon.datasets.name_parsing import format_dicom_id, normalise_text, strip_issuer
from ophtha_daemon.datasets.pseudonyms import Pseudonymiser
from ophtha_daemon.intake.identity import has_real_id
from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.store import review_queries, review_rules
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.tables import RegisteredBundle, Review

_DISPUTED_REASON = "its reviewers disagree; one of them must change their review"


@dataclass(frozen=True)
class EyeLabel:
    exam_id: int
    eye_key: str
    patient: str
    """The ID and issuer or, for a placeholder ID, the study's UID."""
    has_real_id: bool
    outcome: Outcome
    image_ids: list[int]
    """The images to train on."""
    marked_frames: set[tuple[int, int]]
    """The frames that any reviewer marked."""
    disputed_frames: set[tuple[int, int]]
    """The marked frames that another reviewer, who marked other frames, left unmarked."""
    is_blind: bool
    unreviewed_count: int
    """The number of the eye's images that `outcome` does not cover."""
    is_disputed: bool
    """The deciding reviews conflict, so `outcome` is no label."""
    overrules_label: bool
    """A review from the labelling queue conflicts with the clinical review that gave `outcome`."""
    invalid_reason: str
    """Empty if the label is still valid."""

    @property
    def name(self) -> str:
        """A display name that contains no patient ID or UID."""
        series = f"series of image {min(self.image_ids, default=0)}"
        return f"exam {self.exam_id}, {self.eye_key if self.eye_key in ('R', 'L') else series}"

    @property
    def is_comparable(self) -> bool:
        """Whether the review covers the same images as a model's latest result."""
        return not self.invalid_reason and not self.unreviewed_count


def list_eye_labels(session: Session, task: Task, *, only_sampled: bool = False) -> list[EyeLabel]:
    """Return a label for each reviewed eye. With `only_sampled`, use only sampled and blind reviews."""
    exam_ids = review_queries.list_reviewed_exam_ids(session, task, only_sampled=only_sampled)
    all_reviews = review_queries.group_reviews(session, exam_ids)
    instances = review_queries.group_instances_by_eye(session, exam_ids)
    held_ids, labels = review_queries.list_held_exam_ids(session), []
    for exam_id in exam_ids:
        ids_by_eye = {key: {row.id for row in rows} for key, rows in instances[exam_id].items()}
        owner = next((rows[-1] for rows in instances[exam_id].values()), None)
        is_real = bool(owner and has_real_id(owner))
        patient = owner and (format_dicom_id(owner.patient_id, owner.issuer) if is_real else owner.study_uid)
        for eye_key, eye in _iter_eyes(all_reviews[exam_id], ids_by_eye, only_sampled):
            usable = [review for review in eye.reviews if eye.image_ids.issuperset(review.image_ids)]
            if only_sampled:
                deciding: Sequence[Review] = [review for review in usable if review.is_blind] or usable
            else:
                deciding = review_rules.EyeReviews(eye.image_ids, usable).reference_reviews
            selected = review_rules.select_label_review(deciding)
            review, invalid_reason = selected or (deciding or eye.reviews)[-1], ""
            if exam_id in held_ids:
                invalid_reason = "the exam is on hold, so whose images these are is in doubt"
            elif not usable:
                invalid_reason = "images that the reviewer saw have been withdrawn; review it again"
            elif not selected:
                invalid_reason = _DISPUTED_REASON
            marking = [row for row in deciding if row.marked_frames]
            marked_frames, disputed_frames = _merge_marks(marking)
            label = EyeLabel(
                exam_id=exam_id,
                eye_key=eye_key,
                patient=patient or "",
                has_real_id=is_real,
                outcome=review.outcome,
                image_ids=sorted({image_id for row in marking or [review] for image_id in row.image_ids}),
                marked_frames=marked_frames,
                disputed_frames=disputed_frames,
                is_blind=review.is_blind,
                unreviewed_count=len(eye.image_ids.difference(review.image_ids)),
                is_disputed=invalid_reason == _DISPUTED_REASON,
                overrules_label=not (only_sampled or invalid_reason) and review_rules.has_conflict(usable),
                invalid_reason=invalid_reason,
            )
            labels.append(label)
    return labels


def list_dispute_notes(labels: Sequence[EyeLabel]) -> list[str]:
    counts = {
        "Eyes left out, since their reviewers disagree": sum(label.is_disputed for label in labels),
        "Eyes whose clinical review is used, although a label from the queue disagrees": sum(
            label.overrules_label for label in labels
        ),
    }
    return [f"{description}: {count}." for description, count in counts.items() if count]


def _iter_eyes(
    reviews: Sequence[Review], ids_by_eye: review_rules.ImageIdsByEye, only_sampled: bool
) -> Iterator[tuple[str, review_rules.EyeReviews]]:
    """Yield each reviewed eye with the reviews that count, including those with withdrawn images.

    With `only_sampled`, only a blind review replaces its author's review of the same images. Reviewers
    re-examine eyes on which the model disagrees with them, so other corrections would be biased.
    """
    groups: dict[str, dict[object, Review]] = {}
    for review in reviews:
        if review.is_sampled or review.is_blind if only_sampled else review.is_current:
            group = groups.setdefault(review_rules.locate_review(review, ids_by_eye), {})
            previous = group.get(key := review.author if only_sampled else review.id)
            if review.is_blind or not previous or previous.image_ids != review.image_ids:
                group[key] = review
    for eye_key, group in groups.items():
        yield eye_key, review_rules.EyeReviews(frozenset(ids_by_eye.get(eye_key, ())), list(group.values()))


def _merge_marks(reviews: Sequence[Review]) -> tuple[set[tuple[int, int]], set[tuple[int, int]]]:
    """Return `marked_frames` and `disputed_frames` of `EyeLabel`."""
    marks = [{(image_id, frame) for image_id, frame in review.marked_frames} for review in reviews]
    marked, disputed = set[tuple[int, int]]().union(*marks), set()
    for review, own_marks in zip(reviews, marks, strict=True):
        image_ids = set(review.image_ids)
        disputed |= {frame for frame in marked - own_marks if frame[0] in image_ids}
    return marked, disputed


def find_seen_exams(session: Session, bundle: RegisteredBundle, labels: Iterable[EyeLabel]) -> set[int]:
    """Return the exam IDs of the patients used to train `bundle`, calibrate it or fit its thresholds."""
    if not (ids := set(map(strip_issuer, review_queries.list_training_patients(session, bundle)))):
        return set()
    pseudonyms = Pseudonymiser(session)
    seen = [label for label in labels if ids & {label.patient, pseudonyms.encode_patient(label.patient)}]
    ids |= {strip_issuer(label.patient) for label in seen}
    exams = review_queries.list_exam_patients(session, bundle.task)
    matching_ids = {exam_id for exam_id, patient in exams if strip_issuer(normalise_text(patient)) in ids}
    return matching_ids | {label.exam_id for label in seen}


def get_unblinded_warning(sample: Iterable[EyeLabel]) -> str:
    """Warn of unblinded labels. Excluding them would bias `sample`, because reviewers open flagged exams."""
    count = sum(not label.is_blind for label in sample)
    warning = "Eyes of the random sample whose reviewer had seen a model's answer, and may lean to it"
    return f"{warning}: {count}." if count else ""
