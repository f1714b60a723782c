"""The table of an eye's earlier visits, and the chart of its vCDR."""

import datetime
from collections.abc import Sequence
from itertools import pairwise

from ophtha_daemon.core.results import Prior
from ophtha_daemon.reports import messages
from ophtha_daemon.reports.pdf.box import MUTED_GREY, Box, get_line_height
from ophtha_daemon.reports.pdf.charts import BAR_COLOUR, FLAG_COLOUR
from ophtha_daemon.reports.pdf.text_layout import get_font_name
from ophtha_daemon.reports.summary import EyeSummary

_SIZE = 7.5
_MAX_ROWS = 4
_SIGNED_MARK = "\N{DAGGER}"
_CHART_HEIGHT = 50
_TABLE_WIDTH = 158
_MIN_VCDR_SPAN = 0.4
"""The minimum range of the chart's axis, so that measurement noise does not look like a trend."""


def measure_visits(box: Box, eye: EyeSummary) -> float:
    if not eye.priors:
        return 0
    return _measure_table(eye) + box.measure_paragraphs(_list_footnotes(eye), _SIZE) + 6


def draw_visits(box: Box, eye: EyeSummary, date: datetime.date | None, has_frames: bool) -> None:
    """`date` is that of the current visit. With `has_frames`, the table counts flagged frames."""
    if not eye.priors:
        return
    strip = box.split_top(_measure_table(eye))
    table, chart = strip.split_columns(_TABLE_WIDTH, min(strip.width, 400) - _TABLE_WIDTH - 4, gap=4)
    if _has_chart(eye) and eye.disc and date:
        _draw_chart(chart, eye.priors, date, eye.disc.vcdr.value)
    table.width = max(table.width, 200 * has_frames)

    def draw_row(values: Sequence[str], bold: bool = False, **style: float) -> None:
        cells = table.split_top(get_line_height(_SIZE)).split_columns(50, 83, 55 if has_frames else 25, gap=0)
        for cell, value in zip(cells, values, strict=True):
            cell.write_text(value, _SIZE, 1, bold, **style)

    draw_row(["Earlier visit", "Result", "Flagged frames" if has_frames else "vCDR"], grey=MUTED_GREY)
    table.draw_rule()
    for prior in _select_priors(eye.priors):
        vcdr = (
            f"{prior.vcdr.value:.2f}{'*' if prior.incomparable_reason else ''}"
            if prior.vcdr
            else "\N{EM DASH}"
        )
        value = str(prior.flagged_count) if has_frames else vcdr
        outcome = messages.SHORT_OUTCOMES[prior.outcome] + _SIGNED_MARK * prior.is_signed
        draw_row([messages.format_date(prior.date), outcome, value], prior.is_changed)
    box.write_paragraphs(_list_footnotes(eye), _SIZE)
    box.add_space(6)


def _select_priors(priors: Sequence[Prior]) -> Sequence[Prior]:
    """Return the newest visits and the baseline."""
    return priors if len(priors) <= _MAX_ROWS else [*priors[: _MAX_ROWS - 1], priors[-1]]


def _has_chart(eye: EyeSummary) -> bool:
    return any(prior.vcdr_change is not None for prior in eye.priors)


def _measure_table(eye: EyeSummary) -> float:
    height = (1 + len(_select_priors(eye.priors))) * get_line_height(_SIZE)
    return max(height, _CHART_HEIGHT * _has_chart(eye)) + 1


def _list_footnotes(eye: EyeSummary) -> list[str]:
    sentences = []
    if omitted_count := len(eye.priors) - len(_select_priors(eye.priors)):
        sentences.append(f"{messages.format_count(omitted_count, 'more visit')} in the structured report.")
    if any(prior.is_signed for prior in _select_priors(eye.priors)):
        sentences.append(f"{_SIGNED_MARK}\xa0Signed by a clinician.")
    if reasons := dict.fromkeys(filter(None, (prior.incomparable_reason for prior in eye.priors))):
        sentences.append(f"*\xa0Not comparable: {'; '.join(reasons)}.")
    if eye.trend and not eye.disc:  # The result card has the trend of a measured eye.
        sentences.append(eye.trend)
    return [" ".join(sentences)] if sentences else []


def _draw_chart(box: Box, priors: Sequence[Prior], date: datetime.date, vcdr: float) -> None:
    """Plot only comparable visits: a line to another device's value would suggest a change."""
    points = [(date, vcdr)]
    points += [(prior.date, vcdr - prior.vcdr_change) for prior in priors if prior.vcdr_change is not None]
    dates, values = zip(*points, strict=True)
    span = max(_MIN_VCDR_SPAN, round(max(values) - min(values) + 0.15, 1))
    low = max(0, min(round((max(values) + min(values) - span) / 2, 1), 1 - span))
    left, bottom, width, height = box.left + 14, box.bottom + 9, box.width - 14, box.height - 11
    days = max(1, (max(dates) - min(dates)).days)
    positions = [
        (left + 4 + (day - min(dates)).days / days * (width - 8), bottom + (value - low) / span * height)
        for day, value in points
    ]
    canvas = box.canvas
    box.set_stroke()
    canvas.rect(left, bottom, width, height)
    canvas.setFillGray(MUTED_GREY)
    canvas.setFont(get_font_name(), 6.5)
    canvas.drawRightString(left - 2, bottom + height - 5, f"{low + span:.1f}")
    canvas.drawRightString(left - 2, bottom, f"{low:.1f}")
    canvas.drawString(left, box.bottom + 1.5, str(min(dates).year))
    canvas.drawCentredString(left + width / 2, box.bottom + 1.5, "vCDR")
    canvas.drawRightString(left + width, box.bottom + 1.5, "now")
    canvas.setStrokeColor(BAR_COLOUR)
    canvas.lines([(*start, *end) for start, end in pairwise(positions)])
    canvas.setFillColor(BAR_COLOUR)
    for x, y in positions[1:]:
        canvas.circle(x, y, 1.4, stroke=0, fill=1)
    if any(prior.is_changed for prior in priors):
        canvas.setFillColor(FLAG_COLOUR)
    canvas.circle(*positions[0], 2.2, stroke=0, fill=1)
