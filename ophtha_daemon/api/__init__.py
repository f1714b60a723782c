"""The public Python API. Importing it loads no DICOM, database or model library."""

from ophtha_daemon.api.errors import IncompleteAnalysisError, ModalityRequiredError, NoActiveModelError
from ophtha_daemon.api.evaluation_results import (
    Claim,
    ClassCounts,
    CrossValidationResult,
    DeviceResult,
    Estimate,
    EvaluationResult,
    Exclusion,
    Group,
    SeenCase,
    TrainingResult,
    ValidationResult,
)
from ophtha_daemon.api.exams import analyze_files, list_exams
from ophtha_daemon.api.results import (
    Exam,
    ExamListing,
    EyeResult,
    FlaggedImage,
    Measurement,
    Measurements,
    Prior,
    RejectedImage,
    ReportFile,
    SignedEye,
    SignOff,
    UnassignedObject,
)
from ophtha_daemon.api.training import cross_validate_recipe, train_model, validate_model
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Modality, Outcome, Task
from ophtha_daemon.models.reasons import ReasonCode

__all__ = [
    "Claim",
    "ClassCounts",
    "CrossValidationResult",
    "DeviceResult",
    "Estimate",
    "EvaluationResult",
    "Exam",
    "ExamListing",
    "Exclusion",
    "EyeResult",
    "FlaggedImage",
    "Group",
    "IncompleteAnalysisError",
    "Measurement",
    "Measurements",
    "Modality",
    "ModalityRequiredError",
    "NoActiveModelError",
    "OphthaError",
    "Outcome",
    "Prior",
    "ReasonCode",
    "RejectedImage",
    "ReportFile",
    "SeenCase",
    "SignOff",
    "SignedEye",
    "Task",
    "TrainingResult",
    "UnassignedObject",
    "ValidationResult",
    "analyze_files",
    "cross_validate_recipe",
    "list_exams",
    "train_model",
    "validate_model",
]
