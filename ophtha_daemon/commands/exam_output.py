"""Text output for exams, results and unassigned objects."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ophtha_daemon.commands.context import print_table, to_printable

if TYPE_CHECKING:
    from ophtha_daemon.store.removal_tables import Removal


def print_exams(listing: dict[str, Any]) -> None:
    if not listing["exams"]:
        print("No exams.")
    else:
        columns = ("id", "patient_id", "date", "task", "images", "revision", "state")
        print_table(
            ("Exam", "Patient", "Date", "Task", "Images", "Revision", "State", "Results"),
            ([*(exam[name] for name in columns), _format_outcomes(exam)] for exam in listing["exams"]),
        )
    for group in ("skipped", "held"):
        if objects := listing[group]:
            rows = ((o.get("path") or o["sop_instance_uid"], o["patient_id"], o["reason"]) for o in objects)
            print()
            print_table((group.capitalize(), "Patient", "Reason"), rows)
    if listing["comparing"]:
        print(f"\n{len(listing['comparing'])} resent objects wait to be compared with their first copies.")


def print_results(exam: dict[str, Any]) -> None:
    from ophtha_daemon.reports.messages import format_percent, get_eye_name

    if exam["failure"]:
        print(f"  Not analysed: {exam['failure']}")
    for result in exam["results"]:
        source = ", model" if result.get("signed_outcome") else ""
        print(f"  {get_eye_name(result['eye'])}{source}: {result['verdict']}")
        rejection_counts = Counter(image["reason"] for image in result["rejected"])
        lines = [*result["reasons"], *result["notes"]]
        if measurements := result["measurements"]:
            lines.append(_format_measurements(measurements))
        lines += map(_format_prior, result.get("priors", ()))
        lines += [f"left out ({count}): {reason}" for reason, count in rejection_counts.items()]
        for flag in result["flagged"]:
            frame = f" frame {flag['frame']}" if flag["frame"] else ""
            score = "" if flag["score"] is None else f" (score {format_percent(flag['score'])})"
            lines.append(f"flagged: {flag.get('path') or flag['sop_instance_uid']}{frame}{score}")
        for line in lines:
            print(f"    {to_printable(line)}")
    if exam["vcdr_asymmetry"] is not None:
        print(f"  vCDR, right minus left eye: {exam['vcdr_asymmetry']:+z.2f}")


def print_sign_offs(exam: dict[str, Any]) -> None:
    from ophtha_daemon.reports.messages import SIGNED_HEADLINES, format_count, get_eye_name

    for item in exam["sign_offs"]:
        signer = (
            f"{item['signer_name']} ({item['account']}), {item['signed_at']}, revision {item['revision']}"
        )
        status = "" if item["is_current"] else "; amended or withdrawn"
        print(f"\nSign-off {item['number']} by {to_printable(signer)}{status}")
        for eye in item["eyes"]:
            details = (
                format_count(eye["images"], "image")
                + "; measurements rejected" * eye["is_measurement_rejected"]
            )
            print(f"  {get_eye_name(eye['eye'])}: {SIGNED_HEADLINES[eye['outcome']]} ({details})")
            if eye["note"]:
                print(f"    {to_printable(eye['note'])}")


def print_outdated(removals: Sequence[Removal]) -> None:
    if rows := [(row.object_type, row.study_uid, row.sop_instance_uid) for row in removals]:
        print("Remove these reports and images from the PACS; the images are no longer in their exam:")
        print_table(("Kind", "Study", "Instance"), rows)
    else:
        print("No report in the PACS needs to be removed.")


def _format_measurements(measurements: dict[str, Any]) -> str:
    vcdr, values = measurements["vcdr"], {name: item["value"] for name, item in measurements.items()}
    interval = "" if vcdr["low"] is None else f" ({vcdr['low']:.2f} to {vcdr['high']:.2f})"
    rim = f"narrowest rim {values['rim_ratio']:.2f} disc diameters, at {values['rim_clock_hour']} o'clock"
    return f"vCDR {vcdr['value']:.2f}{interval}; area ratio {values['area_ratio']:.2f}; {rim}"


def _format_prior(prior: dict[str, Any]) -> str:
    from ophtha_daemon.reports.messages import format_count

    text = (
        f"earlier visit, {prior['date']}: {prior['outcome']}{' (signed)' if prior.get('is_signed') else ''}"
    )
    if vcdr := prior["measurements"].get("vcdr"):
        text += f", vCDR {vcdr['value']:.2f}"
    elif prior["flagged_count"]:
        text += f", {format_count(prior['flagged_count'], 'image')} flagged"
    if prior["vcdr_change"] is not None:
        comparison = "exceeds" if prior["is_changed"] else "is within"
        return f"{text}; the change of {prior['vcdr_change']:+z.2f} {comparison} the repeatability"
    return f"{text}; not comparable: {reason}" if (reason := prior["incomparable_reason"]) else text


def _format_outcomes(exam: dict[str, Any]) -> str | None:
    from ophtha_daemon.store.audit import NOT_ANALYSED

    outcomes = [f"{result['eye'] or 'eye not stated'}: {result['label']}" for result in exam["results"]]
    text = NOT_ANALYSED if exam["failure"] else ", ".join(outcomes) or None
    if sign_off := next((item for item in exam["sign_offs"] if item["is_current"]), None):
        signed = ", ".join(f"{eye['eye'] or 'eye not stated'}: {eye['outcome']}" for eye in sign_off["eyes"])
        is_newer = text and sign_off["revision"] != exam["revision"]
        return f"signed {signed}" + (f"; model since then {text}" if is_newer else "")
    return text
