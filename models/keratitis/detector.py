"""A loaded two-stage keratitis model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from ophtha_daemon.models.cases import ImageInput, Pixels
from ophtha_daemon.models.errors import UnreadableImageError
from ophtha_daemon.models.findings import Finding, KeratitisDetails
from ophtha_daemon.models.imaging.ivcm import FRAME_SIZE, extract_frame, map_to_source, resize_frame
from ophtha_daemon.models.imaging.out_of_distribution import OUT_OF_DISTRIBUTION, OutOfDistributionDetector
from ophtha_daemon.models.keratitis import windows
from ophtha_daemon.models.keratitis.frame_vector import HASH_WIDTH, FrameDetail, compute_frame_hash
from ophtha_daemon.models.keratitis.heat_map import compute_heat_map, draw_heat_map, find_regions
from ophtha_daemon.models.keratitis.image_network import FrameSummary, ImageNetwork
from ophtha_daemon.models.keratitis.preparation import preprocess_frame
from ophtha_daemon.models.keratitis.rules import find_borderline_frames
from ophtha_daemon.models.keratitis.scores import ExamScores
from ophtha_daemon.models.keratitis.sequence_network import SequenceNetwork
from ophtha_daemon.models.keratitis.views import compute_thumbnail, find_repeated_views
from ophtha_daemon.models.progress import map_in_threads
from ophtha_daemon.models.runtime.network_specs import Network
from ophtha_daemon.models.runtime.networks import Networks
from ophtha_daemon.models.tasks import Illustration, ImageFeatures, Json, Model, Thresholds

COMPARED_LENGTHS = (5, 7, 9)
_MAX_ILLUSTRATION_COUNT = 4
_FRAMES = "frames"
_MAX_PENDING_FRAMES = 128
"""The number of frames that decoding may run ahead of the network: two GPU batches."""
_MIN_DETAIL_PROBABILITY = 0.1
"""Frames that score lower store no `FrameDetail`, which is fifty times the size of their features."""


class Detector(Model):
    def __init__(
        self,
        image_network: ImageNetwork,
        sequence_network: SequenceNetwork | None,
        ood_detector: OutOfDistributionDetector,
        calibration: Json,
        window_length: int,
    ) -> None:
        """Without `sequence_network` (training on standalone frames), a window's score is its maximum."""
        self.image_network, self.sequence_network = image_network, sequence_network
        self.ood_detector, self.calibration, self.window_length = ood_detector, calibration, window_length
        network = Network.from_module(image_network, (image_network.size, image_network.size))
        self.networks = Networks({_FRAMES: network}, str(image_network.device))

    def extract_features(self, images: Sequence[ImageInput]) -> list[ImageFeatures]:
        unreadable: dict[int, ImageFeatures] = {}
        hashes, reasons, geometries, thumbnails, signatures = [], [], [], [], []

        def iter_frames() -> Iterator[Pixels]:
            preprocess = partial(preprocess_frame, size=self.image_network.size)
            preprocessed = map_in_threads(preprocess, images, _MAX_PENDING_FRAMES)
            for index, (frame, reason, geometry, signature) in enumerate(preprocessed):
                if frame is None:
                    unreadable[index] = ImageFeatures(rejection_reason=reason)
                    continue
                hashes.append(compute_frame_hash(frame))
                reasons.append(reason)
                signatures.append(signature)
                geometries.append(geometry)
                thumbnails.append(compute_thumbnail(frame))
                yield frame

        rows = list(self.networks.run_network(_FRAMES, iter_frames()))
        if not rows:
            return list(unreadable.values())
        vectors, appearances, cells = self.image_network.split_rows(np.array(rows))
        features = self.build_features(hashes, vectors, appearances, reasons)
        probabilities = self._calibrate_logits(vectors[:, -1], "frame_scaling")
        for index in np.flatnonzero(probabilities >= _MIN_DETAIL_PROBABILITY).tolist():
            prefix = FrameDetail(geometries[index], thumbnails[index], cells[index]).to_prefix()
            features[index] = replace(features[index], vector=np.append(prefix, features[index].vector))
        scored = (replace(item, signature=value) for item, value in zip(features, signatures, strict=True))
        return [unreadable.get(index) or next(scored) for index in range(len(images))]

    def build_features(
        self,
        hashes: Sequence[NDArray[np.float32]],
        vectors: NDArray[np.float32],
        appearances: NDArray[np.float32],
        reasons: Sequence[str | None],
    ) -> list[ImageFeatures]:
        """A rejected frame retains its vector, since it may be the only one that shows disease."""
        distances = self.ood_detector.compute_distance(appearances)
        return [
            ImageFeatures(row, reason or (OUT_OF_DISTRIBUTION if distance > 1 else None), float(distance))
            for row, reason, distance in zip(np.hstack([hashes, vectors]), reasons, distances, strict=True)
        ]

    def score_eye(self, images: Sequence[ImageInput], features: Sequence[ImageFeatures]) -> Json:
        runs = [image.run for image in images]
        rows = np.zeros((len(features), HASH_WIDTH + self.image_network.head.width + 1), np.float32)
        is_scored = np.array([bool(item.vector.size) for item in features], bool)
        is_usable = np.array([item.rejection_reason is None for item in features], bool)
        details = {}
        for index in np.flatnonzero(is_scored).tolist():
            prefix, rows[index] = np.split(features[index].vector, [-rows.shape[1]])
            if prefix.size:
                details[index] = FrameDetail.from_prefix(prefix)
        hashes, vectors = np.hsplit(rows, [HASH_WIDTH])
        frames = self._calibrate_logits(vectors[:, -1], "frame_scaling")

        def to_list(values: NDArray[np.float64]) -> list[float | None]:
            padded = np.full(len(features), None)
            padded[is_scored] = values.round(6).tolist()
            return padded.tolist()

        by_length = {}
        for length in sorted({self.window_length, *COMPARED_LENGTHS}):
            members = windows.build_window_members(runs, length)
            # The window of a usable frame contains only usable frames.
            is_member = np.where(is_usable[:, None], is_usable[members], is_scored[members])
            members = np.where(is_member, members, windows.ABSENT)[is_scored]
            if self.sequence_network is None or not len(members):
                by_length[str(length)] = to_list(windows.compute_window_max(frames, members))
            else:
                logits = self.sequence_network.predict_logits(vectors, members)
                by_length[str(length)] = to_list(self._calibrate_logits(logits, "window_scaling"))
        ranked = sorted(details, key=lambda index: -frames[index])
        return ExamScores(
            runs=runs,
            rejection_reasons=[item.rejection_reason for item in features],
            frames=to_list(frames[is_scored]),
            windows=by_length,
            window_length=self.window_length,
            calibrated_frames=self.calibration["calibrated_frames"],
            notes=self.calibration["notes"],
            distinct_frames=len(np.unique(hashes[is_usable], axis=0)),
            repeated_views=find_repeated_views({i: details[i].thumbnail for i in ranked if is_usable[i]}),
            regions={str(i): find_regions(detail.cells, detail.geometry) for i, detail in details.items()},
        ).to_json()

    def find_borderline_images(
        self,
        images: Sequence[ImageInput],
        features: Sequence[ImageFeatures],
        scores: Json,
        thresholds: Thresholds,
    ) -> list[int]:
        return find_borderline_frames(scores, thresholds)

    def render_illustrations(self, images: Sequence[ImageInput], finding: Finding) -> list[Illustration]:
        indices = self._select_illustrated_frames(images, finding)
        preprocessed = {index: preprocess_frame(images[index], FRAME_SIZE) for index in indices}
        frames = {index: item.frame for index, item in preprocessed.items() if item.frame is not None}
        scales = {index: item.geometry.extent[0] / FRAME_SIZE for index, item in preprocessed.items()}
        plain = [
            Illustration(index, "Highest-scoring frame", np.dstack([frame] * 3), source_scale=scales[index])
            for index, frame in frames.items()
        ]
        if not (finding.flagged and frames):
            return plain  # A heat map always has a maximum, which would suggest a finding here.
        return [
            replace(
                item,
                caption="Left out, but suspect"
                if index in finding.rejected
                else "Amber: suspected filaments",
                overlay=draw_heat_map(frames[index], cells),
            )
            for index, item, cells in zip(
                frames, plain, self._summarise_frames(frames.values()).cells, strict=True
            )
        ]

    def compute_saliency(self, image: ImageInput) -> NDArray[np.float32] | None:
        """Return the heat map times the frame's probability, so that a negative frame stays near zero."""
        try:
            pixels = image.load()
            features, _, (cells,) = self._summarise_frames([extract_frame(pixels)])
        except UnreadableImageError:
            return None
        (probability,) = self._calibrate_logits(features[:, -1], "frame_scaling").tolist()
        return map_to_source(probability * compute_heat_map(cells, FRAME_SIZE), pixels)

    def _select_illustrated_frames(self, images: Sequence[ImageInput], finding: Finding) -> list[int]:
        if finding.flagged:
            scores = np.zeros(len(images))
            flagged = np.array([flag.image_index for flag in finding.flagged])
            scores[flagged] = [flag.score for flag in finding.flagged]
            foci = windows.find_foci(flagged, scores, [image.run for image in images], self.window_length)
            return windows.select_across_foci(foci, scores, _MAX_ILLUSTRATION_COUNT)
        if isinstance(finding.details, KeratitisDetails):
            return [int(np.nanargmax(np.array(finding.details.frame_scores, float)))]
        return []

    def _summarise_frames(self, frames: Iterable[Pixels]) -> FrameSummary:
        resized = (resize_frame(frame, self.image_network.size) for frame in frames)
        return self.image_network.split_rows(np.array(list(self.networks.run_network(_FRAMES, resized))))

    def _calibrate_logits(self, logits: NDArray[np.float32], scaling: str) -> NDArray[np.float64]:
        slope, offset = self.calibration[scaling]
        return expit(slope * logits.astype(float) + offset)
