"""The evidence panel of one eye: its measurements, images, earlier visits, and used or excluded inputs."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from ophtha_daemon.models.findings import KeratitisDetails, Outcome, Task
from ophtha_daemon.reports import codes, messages
from ophtha_daemon.reports.measurement_messages import format_rim, format_vcdr
from ophtha_daemon.reports.pdf.box import MUTED_GREY, Box, get_line_height
from ophtha_daemon.reports.pdf.charts import TEXT_SIZE, draw_opinions, draw_scores
from ophtha_daemon.reports.pdf.figures import choose_layout, draw_row
from ophtha_daemon.reports.pdf.visits import draw_visits, measure_visits
from ophtha_daemon.reports.scores import filter_details
from ophtha_daemon.reports.summary import EyeSummary, FlaggedImage, Summary

MIN_PANEL_HEIGHT = 260

_MAX_PANELS = 2
_MAX_FIGURES = 4
_CHART_HEIGHT = 72
_MAX_TEXT_HEIGHT = 8 * get_line_height(TEXT_SIZE)
_MIN_HEADING_HEIGHT = 50
_MIN_SPLIT_WIDTH = 400
"""A panel of this width has its chart beside its text."""


def draw_panels(page: Box, summary: Summary) -> None:
    """Draw the two most urgent results side by side, with the right eye on the left as clinicians expect."""
    assessed = [eye for eye in summary.eyes if eye.result]
    urgent = sorted(range(len(assessed)), key=lambda index: assessed[index].rank)
    visible = [
        assessed[index] for index in sorted(urgent[: _MAX_PANELS * (page.height > _MIN_HEADING_HEIGHT)])
    ]
    if hidden_count := len(assessed) - len(visible):
        results = messages.format_count(hidden_count, "other result")
        page.write_text(f"Details of {results} are in the structured report.", 8, grey=MUTED_GREY)
        page.add_space(3)
    if not visible:
        return
    boxes = page.split_columns(*[1] * len(visible), gap=14)
    for box, eye in zip(boxes, visible, strict=True):
        _draw_heading(box, eye)
    top = min(box.top for box in boxes) - 3
    contents = []
    for box, eye in zip(boxes, visible, strict=True):
        box.top = top
        # The figure that supports the measurements is first, and so the last to be omitted.
        figures = sorted(eye.figures[:_MAX_FIGURES], key=lambda figure: figure.illustration.overlay is None)
        contents.append((figures, box.height - measure_visits(box, eye) - _measure_details(box, eye)))
    layout, height = choose_layout(contents, boxes[0].width)
    for box, eye, rows in zip(boxes, visible, layout, strict=True):
        for row in rows:
            draw_row(box, row, height, eye)
        box.add_space(2)
        if measure_visits(box, eye) <= box.height:
            draw_visits(box, eye, summary.report.date, summary.report.task is Task.FK)
        _draw_details(box, eye, {figure.illustration.image_index for row in rows for figure in row})


def _draw_heading(box: Box, eye: EyeSummary) -> None:
    box.draw_rule()
    box.add_space(4)
    box.write_text(eye.label + ": evidence of the overruled result" * eye.is_overruled, 10, bold=True)
    if not (eye.result and (disc := eye.disc)):
        return
    box.write_text(f"vCDR {format_vcdr(disc.vcdr)}", 9, bold=True)
    diameter = (
        "" if disc.disc_diameter_mm is None else f"; vertical disc diameter {disc.disc_diameter_mm:.2f} mm"
    )
    box.write_text(f"Cup-to-disc area ratio {disc.area_ratio:.2f}{diameter}", TEXT_SIZE, lines=2)
    box.write_text(f"Narrowest rim {format_rim(disc, eye.result.eye)}", TEXT_SIZE, lines=2)


def _measure_chart(eye: EyeSummary) -> float:
    if not eye.measurements:
        return 0
    line_height = get_line_height(TEXT_SIZE)
    height = (1 + len(eye.sources)) * (line_height + 1) + 3 if eye.sources else _CHART_HEIGHT
    return height + line_height * (eye.outcome is Outcome.INDETERMINATE)


def _measure_details(box: Box, eye: EyeSummary) -> float:
    chart, text = _split_details(box, eye)
    text_height = min(text.measure_paragraphs(_list_lines(eye, ()), TEXT_SIZE), _MAX_TEXT_HEIGHT)
    return max(chart.height, box.top - text.top + text_height) + 2


def _split_details(box: Box, eye: EyeSummary) -> tuple[Box, Box]:
    """Return the boxes of the chart and of the text."""
    if box.width >= _MIN_SPLIT_WIDTH and eye.measurements:
        chart, text = box.split_columns(1.2, 1, gap=16)
    else:
        chart = text = replace(box)
    return chart.split_top(_measure_chart(eye)), text


def _draw_details(box: Box, eye: EyeSummary, displayed: Collection[int]) -> None:
    text = box
    if eye.result and 0 < _measure_chart(eye) < box.height - get_line_height(TEXT_SIZE):
        chart, text = _split_details(box, eye)
        if eye.outcome is Outcome.INDETERMINATE:
            chart.write_text(messages.NOT_A_GRADE, TEXT_SIZE, bold=True)
        if isinstance(details := filter_details(eye.result.finding), KeratitisDetails):
            draw_scores(chart, eye, details)
        else:
            draw_opinions(chart, eye.sources)
    text.write_paragraphs(_list_lines(eye, displayed), TEXT_SIZE)


def _list_lines(eye: EyeSummary, displayed: Collection[int]) -> list[str]:
    """Notes are not repeated here: they follow the result cards."""
    lines = []
    if others := [item for item in eye.flagged if item.image_index not in displayed]:
        lines.append(f"{'Also flagged' if displayed else 'Flagged'}: {_format_locations(others)}")
    if eye.measurements:
        lines.append(" ".join(f"{item.concept.meaning}:\xa0{item.text}." for item in eye.measurements))
    statements = [statement for statement in eye.statements if statement.concept is not codes.COMMENT]
    return lines + [f"{statement.concept.meaning}: {statement.text}" for statement in statements]


def _format_locations(flagged: Sequence[FlaggedImage]) -> str:
    """Group frame numbers under one object prefix, so that all flagged frames fit."""
    numbers = defaultdict(list)
    for item in flagged:
        prefix, _, number = item.location.rpartition(" ")
        score = "" if item.score is None else f"\xa0({messages.format_percent(item.score)})"
        numbers[prefix].append(number + score)
    return "; ".join(f"{prefix} {', '.join(entries)}" for prefix, entries in numbers.items())
