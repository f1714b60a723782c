"""The input of report rendering."""

import datetime
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from pydicom import Dataset
from pydicom.sr.coding import Code

from ophtha_daemon import __version__
from ophtha_daemon.core.results import EyeResult, Prior
from ophtha_daemon.core.sign_offs import ResultStatus, SignOff
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.scope.devices import Scaling
from ophtha_daemon.models.tasks import Illustration
from ophtha_daemon.reports import codes
from ophtha_daemon.reports.references import InstanceReference


@dataclass(frozen=True)
class ModelIdentity:
    name: str
    version: int
    sha256: str
    thresholds: Mapping[str, float]
    thresholds_version: int
    is_demonstration: bool
    model_warnings: Sequence[str] = ()
    backend: str = "float32"
    """The inference backend, such as "openvino-int8"."""
    software_version: str = __version__
    """The release that ran the model."""


@dataclass(frozen=True)
class DeviceAdjustment:
    """The calibration of the device that took an eye's images."""

    thresholds: Mapping[str, float] = field(default_factory=dict)
    """The values that override the model's."""
    scaling: Scaling = field(default_factory=Scaling)


@dataclass(frozen=True)
class PreviousReport(InstanceReference):
    """A structured report that the new report replaces or, by its `purpose`, adds to."""

    purpose: Code | None = codes.REPLACED_REPORT


@dataclass(frozen=True)
class ReplacedRevision:
    """The previous revision, which viewers continue to list."""

    revision: int
    results: Sequence[EyeResult]
    """Empty if that revision was not analysed."""
    reports: Sequence[PreviousReport]
    """The predecessor documents: for each of their revisions, one per study that received it."""
    cause: str
    """The cause of the new revision, as a lower-case phrase: "1 more image arrived"."""
    is_withdrawn: bool = False
    """True if it used superseded images, possibly another patient's. `results` are then not quoted."""
    is_retained: bool = False
    """True if it carries a sign-off that is still current, and so is followed but not replaced."""
    amended: SignOff | None = None
    """The sign-off that the new revision's signer amends."""


@dataclass(frozen=True)
class Report:
    task: Task
    date: datetime.date | None
    """The acquisition date."""
    revision: int
    created_at: datetime.datetime
    """Timezone-aware."""
    evidence: Sequence[Dataset]
    """The unmodified headers of all images in the exam, including rejected images."""
    results: Sequence[EyeResult]
    illustrations: Sequence[Sequence[Illustration]]
    """Parallel to `results`."""
    model: ModelIdentity | None
    failure: str | None = None
    """The reason that the analysis failed. If set, `results` is empty."""
    replaces: ReplacedRevision | None = None
    priors: Sequence[Sequence[Prior]] = ()
    """Parallel to `results`, or empty. Each eye's visits are newest first."""
    tracking_uids: Sequence[str | None] = ()
    """Parallel to `results`, or empty: the UID of a patient's eye at every visit; None if unidentified."""
    adjustments: Sequence[DeviceAdjustment] = ()
    """Parallel to `results`, or empty."""
    status: ResultStatus = ResultStatus.PRELIMINARY
    """Of this revision. It is preliminary after a late image or reprocessing, even with a `sign_off`."""
    sign_off: SignOff | None = None
    """The newest current sign-off. `results` stay the model's, without rejected measurements."""
    other_sign_offs: Sequence[SignOff] = ()
    """The current sign-offs of other clinicians, newest first."""
    unseen_eye_keys: Collection[str] = ()
    """The results with an image or an outcome that the signer of `sign_off` did not see."""
    instance_uids: Mapping[int, str] = field(default_factory=dict)
    """The SOP Instance UID of each image ID in a sign-off."""
    organisation: str = ""
    """The signer's. If empty, each study's institution is used."""

    @property
    def is_verified(self) -> bool:
        return self.status is not ResultStatus.PRELIMINARY
