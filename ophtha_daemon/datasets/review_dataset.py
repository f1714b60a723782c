"""Builds cases from the eyes reviewed in the console, with their images from the spool."""

from collections.abc import Callable, Collection
from dataclasses import asdict, replace

from ophtha_daemon.datasets.assembly import LabelledImage, get_frame_labels, iter_readable_images
from ophtha_daemon.datasets.case_fields import merge_fields, read_header_fields
from ophtha_daemon.datasets.dataset import DICOM_SOURCE, PSEUDONYM_SOURCE, REVIEWS, Dataset
from ophtha_daemon.datasets.name_parsing import parse_eye
from ophtha_daemon.datasets.pseudonyms import Pseudonymiser
from ophtha_daemon.datasets.review_labels import (
    EyeLabel,
    get_unblinded_warning,
    list_dispute_notes,
    list_eye_labels,
)
from ophtha_daemon.datasets.splits import get_stable_split
from ophtha_daemon.dicom.image_inputs import ImageFile, build_images
from ophtha_daemon.intake.spool_reader import load_header
from ophtha_daemon.models.cases import Case
from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.store.exports import ensure_secret
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.revisions import list_instances
from ophtha_daemon.store.tables import Instance


def load_reviewed_dataset(
    home: Home,
    task: Task,
    *,
    only_sampled: bool = False,
    get_skip_reason: Callable[[ImageFile], str] = lambda file: "",
) -> Dataset:
    """Load each eye with the images that were reviewed. A non-empty `get_skip_reason` excludes the eye."""
    dataset, eyes = Dataset(stable_sources={REVIEWS}), []
    ensure_secret(home.database)
    with home.database.begin_read() as session:
        pseudonyms, labels = Pseudonymiser(session), list_eye_labels(session, task, only_sampled=only_sampled)
        rows = [[] if label.invalid_reason else list_instances(session, label.image_ids) for label in labels]
    if only_sampled and (warning := get_unblinded_warning(labels)):
        dataset.add_assumption(warning)
    dataset.assumptions += list_dispute_notes(labels)
    for label, instances in zip(labels, rows, strict=True):
        files = {_open_instance(home, instance): instance.id for instance in instances}
        skip_reasons = filter(None, map(get_skip_reason, files))
        if reason := label.invalid_reason or _get_exclusion_reason(label, files) or next(skip_reasons, ""):
            dataset.add_exclusion(label.name, reason)
            continue
        if count := label.unreviewed_count:
            reason = f"{count} of its images came after the review, and only they are left out"
            dataset.add_exclusion(label.name, reason)
        if count := len(label.disputed_frames):
            reason = f"its reviewers disagree on {count} of its frames, and only they are left out"
            dataset.add_exclusion(label.name, reason)
        fields = merge_fields([read_header_fields(file.header) for file in files])
        is_phantom = any(file.header.is_phantom for file in files)
        eyes.append((label, _build_images(label, files), is_phantom, fields))

    checked = iter_readable_images(dataset, "reviewed exams", [images for _, images, *_ in eyes])
    for (label, _, is_phantom, fields), images in zip(eyes, checked, strict=True):
        if not any(labelled.label is label.outcome for labelled in images):
            dataset.add_exclusion(label.name, "no picture that bears its label can be used")
            continue
        case = Case(
            source=REVIEWS,
            patient=label.patient,
            name=label.name,
            label=label.outcome,
            images=tuple(labelled.image for labelled in images),
            frame_labels=get_frame_labels(task, images),
            split=get_stable_split(label.patient),
            is_phantom=is_phantom,
            eye=label.eye_key if label.eye_key in ("R", "L") else "",
            **asdict(fields),
        )
        dataset.cases.append(case)
        dataset.merge_patients((PSEUDONYM_SOURCE, pseudonyms.encode_patient(label.patient)), case.patient_key)
        if label.has_real_id:
            dataset.merge_patients((DICOM_SOURCE, label.patient), case.patient_key)
        else:
            dataset.add_assumption(
                "Each reviewed study with a placeholder ID counts as a patient of its own."
            )
    return dataset


def _open_instance(home: Home, instance: Instance) -> ImageFile:
    assert instance.modality
    eye = parse_eye(instance.eye or "")
    return ImageFile(load_header(home, instance), instance.modality, eye, instance.region)


def _get_exclusion_reason(label: EyeLabel, files: Collection[ImageFile]) -> str:
    if label.outcome is Outcome.UNGRADABLE:
        return "the reviewer found it ungradable"
    if not all(file.header.has_pixels for file in files):
        return "its files are no longer in the spool; send the study again"
    return ""


def _build_images(label: EyeLabel, image_ids: dict[ImageFile, int]) -> list[LabelledImage]:
    """If any frame is marked, unmarked frames are negative. Otherwise all images have `label.outcome`."""
    images = []
    for source in build_images(list(image_ids)):
        image_id = image_ids[source.files[0]]
        if (frame := (image_id, source.frame or 1)) in label.disputed_frames:
            continue
        is_negative = label.marked_frames and frame not in label.marked_frames
        name = f"{label.name}, image {image_id}" + (f", frame {source.frame}" if source.frame else "")
        outcome = Outcome.NEGATIVE if is_negative else label.outcome
        images.append(LabelledImage(replace(source.image, name=name), outcome))
    return images
