"""A trained model on disk: a self-contained directory that loads offline and without pickle."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save, save_file

from ophtha_daemon.models.backends import BackendVerification, InferenceBackend
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.serialization import dump_dataclass, load_dataclass

FORMAT_VERSION = 3
"""Format 1 manifests lack the key `forms`; formats 1 and 2 lack `devices` and `ages`."""
MANIFEST, WEIGHTS, CARD, CHECKSUMS = "manifest.json", "weights.safetensors", "card.md", "SHA256SUMS"
FILES = (MANIFEST, WEIGHTS, CARD, CHECKSUMS)
COMPILED, SITE_VERIFICATIONS = "compiled", "verified.safetensors"
"""Site-local entries, excluded from the checksums: compiled networks and backend verifications."""
BACKEND_PREFIX = "forms/"
"""The name prefix of backend-specific arrays, as in `forms/openvino-int8/...`."""

Arrays = dict[str, NDArray[Any]]

_REPAIR_HINT = "Import it again from an export, or train it again."


class NewerFormatError(OphthaError):
    """The bundle's format version exceeds `FORMAT_VERSION`."""


@dataclass(frozen=True)
class Manifest:
    name: str
    version: int
    task: Task
    recipe: dict[str, Any]
    calibration: dict[str, Any]
    thresholds: dict[str, float]
    """The values fitted in training. The current thresholds are stored in the database."""
    is_demonstration: bool
    metrics: dict[str, dict[str, float | None]] = field(default_factory=dict, metadata={"alias": "figures"})
    """Held-out metrics, each with `value`, `low` and `high`."""
    model_warnings: list[str] = field(default_factory=list, metadata={"alias": "cautions"})
    training_digests: list[str] = field(default_factory=list)
    """The digests of all training and calibration images, which validation excludes."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """Seed, date, software version and counts."""
    verifications: list[BackendVerification] = field(default_factory=list, metadata={"alias": "forms"})
    """The backends that were compared with float32 on the validation patients."""
    devices: list[dict[str, Any]] | None = None
    """A serialized `Device` per training device; None for phantoms, and for an earlier format."""
    ages: dict[str, Any] = field(default_factory=dict)
    """The serialized `AgeRange` of the training patients."""
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: Manifest
    sha256: str
    """The hash of the checksum file, which covers every other file."""

    @classmethod
    def write_directory(cls, directory: Path, manifest: Manifest, weights: Arrays, card: str) -> Self:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / MANIFEST).write_text(json.dumps(dump_dataclass(manifest), indent=1), encoding="utf-8")
        save_file({name: array.copy(order="C") for name, array in weights.items()}, directory / WEIGHTS)
        (directory / CARD).write_text(card, encoding="utf-8")
        (directory / CHECKSUMS).write_bytes(_compute_checksums(directory))
        return cls.from_directory(directory)

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Raise `OphthaError` if the bundle is incomplete, modified or from a later release."""
        if missing := [name for name in FILES if not (directory / name).is_file()]:
            raise OphthaError(f"The bundle in {directory} lacks {', '.join(missing)}. {_REPAIR_HINT}")
        checksums = _compute_checksums(directory)
        if checksums != (directory / CHECKSUMS).read_bytes():
            reason = "its checksums do not match"
            raise OphthaError(f"The bundle in {directory} is damaged: {reason}. {_REPAIR_HINT}")
        return cls(directory, read_manifest(directory), hashlib.sha256(checksums).hexdigest())

    def load_weights(self) -> Arrays:
        return load_file(self.directory / WEIGHTS)

    def move_compiled(self, directory: Path) -> None:
        """Move the compiled networks to the bundle's new `directory`, to avoid converting them again."""
        with suppress(OSError):  # The cache is optional and may not exist.
            (self.directory / COMPILED).rename(directory / COMPILED)

    def load_verifications(self) -> tuple[list[BackendVerification], Arrays]:
        """Return the latest verification of each backend, and the arrays of all that ever passed."""
        training_arrays, _ = _read_backend_arrays(self.directory / WEIGHTS)
        if not (self.directory / SITE_VERIFICATIONS).exists():
            return self.manifest.verifications, training_arrays
        with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError):
            arrays, metadata = _read_backend_arrays(self.directory / SITE_VERIFICATIONS)
            if metadata["bundle"] == self.sha256 and metadata["checksum"] == compute_array_digest(arrays):
                entries = json.loads(metadata["trials"])
                return [load_dataclass(BackendVerification, entry) for entry in entries], arrays
        # The damaged file may have rejected a backend that training accepted.
        reason = f"{SITE_VERIFICATIONS} is damaged"
        return [BackendVerification(b, 0, rejection_reason=reason) for b in InferenceBackend], training_arrays

    def serialize_verifications(self, verifications: Sequence[BackendVerification], arrays: Arrays) -> bytes:
        """Return the new content of `SITE_VERIFICATIONS`. Other backends retain their previous entries."""
        previous, previous_arrays = self.load_verifications()
        verified_backends = {verification.backend for verification in verifications}
        arrays = previous_arrays | arrays
        retained = [entry for entry in previous if entry.backend not in verified_backends]
        metadata = {"bundle": self.sha256, "trials": json.dumps(dump_dataclass([*verifications, *retained]))}
        return save(arrays, metadata | {"checksum": compute_array_digest(arrays)})


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest without verifying the checksums, which is slow for large weights."""
    try:
        fields = json.loads((directory / MANIFEST).read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise NewerFormatError(
                f"The bundle in {directory} was written by a later release. Upgrade Ophtha."
            )
        return load_dataclass(Manifest, fields)
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise OphthaError(f"The bundle in {directory} has no valid manifest. {_REPAIR_HINT}") from error


def _read_backend_arrays(path: Path) -> tuple[Arrays, dict[str, str]]:
    with safe_open(path, "numpy") as file:
        names = [name for name in file.keys() if name.startswith(BACKEND_PREFIX)]  # noqa: SIM118
        return {name: file.get_tensor(name) for name in names}, file.metadata()


def select_by_prefix(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> Arrays:
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def compute_array_digest(arrays: Mapping[str, NDArray[Any]]) -> str:
    return hashlib.sha256(save(dict(arrays))).hexdigest()


def compute_prefix_digest(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> str:
    """Hash the arrays whose names begin with `prefix`, without copying them."""
    digest = hashlib.sha256()
    for name, array in sorted(select_by_prefix(prefix, arrays).items()):
        digest.update(f"{name}{array.shape}".encode())
        digest.update(array.ravel().data)
    return digest.hexdigest()


def _compute_checksums(directory: Path) -> bytes:
    """Return the checksums in the format of `sha256sum`."""
    lines = []
    for name in (MANIFEST, WEIGHTS, CARD):
        with (directory / name).open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")
    return "".join(lines).encode()
