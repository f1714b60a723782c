"""Measurements and priors in the format of `--json` and the results export."""

from collections.abc import Sequence
from typing import Any

from ophtha_daemon.core.measurements import compute_vcdr_asymmetry
from ophtha_daemon.core.results import EyeResult, Prior
from ophtha_daemon.models.findings import Finding, Measurement

_DECIMALS = 4


def describe_measurements(finding: Finding) -> dict[str, dict[str, float | None]]:
    """Return the eye's measurements by name. One that is unknown has no key."""
    if not finding.measurements:
        return {}
    disc = finding.measurements[0]
    values = {
        "area_ratio": disc.area_ratio,
        "rim_ratio": disc.rim_ratio,
        "rim_clock_hour": disc.rim_clock_hour,
        "disc_diameter_mm": disc.disc_diameter_mm,
        "rim_width_mm": disc.rim_width_mm,
    }
    others = {
        name: _describe_value(Measurement(value)) for name, value in values.items() if value is not None
    }
    return {"vcdr": _describe_value(disc.vcdr), **others}


def describe_asymmetry(results: Sequence[EyeResult]) -> float | None:
    return _round_value(compute_vcdr_asymmetry(results))


def describe_prior(prior: Prior) -> dict[str, Any]:
    return {
        "exam": prior.exam_id,
        "date": prior.date,
        "outcome": prior.outcome,
        "is_signed": prior.is_signed,
        "measurements": {"vcdr": _describe_value(prior.vcdr)} if prior.vcdr else {},
        "flagged_count": prior.flagged_count,
        "vcdr_change": _round_value(prior.vcdr_change),
        "is_changed": None if prior.vcdr_change is None else prior.is_changed,
        "incomparable_reason": prior.incomparable_reason,
    }


def _describe_value(measurement: Measurement) -> dict[str, float | None]:
    values = {"value": measurement.value, "low": measurement.low, "high": measurement.high}
    return {key: _round_value(value) for key, value in values.items()}


def _round_value(value: float | None) -> float | None:
    return None if value is None else round(value, _DECIMALS)
