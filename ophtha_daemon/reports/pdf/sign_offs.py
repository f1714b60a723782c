"""The signed conclusions at the top of the page, and the banner of a finding that the signer has not seen."""

from dataclasses import replace

from ophtha_daemon.reports.pdf.box import Box, get_line_height, wrap_text
from ophtha_daemon.reports.pdf.cards import COLOURS, Card, Paragraph, draw_card
from ophtha_daemon.reports.sign_off_summary import SignOffSummary
from ophtha_daemon.reports.summary import Severity, Summary, get_outcome_rank

_MAX_CARDS = 3
_RESERVED_HEIGHT = 360
"""For everything that this module draws except notes. The structured report has each note in full."""
_MAX_TEXT_LINES = 6


def draw_sign_offs(page: Box, summary: Summary) -> None:
    newest, *others = summary.sign_offs
    page.write_text(f"Conclusion signed by {newest.attribution}", 11, lines=2, bold=True)
    page.write_text(newest.coverage, 9, lines=2)
    page.add_space(4)
    _draw_conclusions(page, newest)
    paragraphs = [
        " ".join((f"Also signed by {other.attribution}.", *(item.text for item in other.conclusions)))
        + f" {other.coverage}"
        for other in others
    ]
    if summary.disagreement:
        page.write_text(summary.disagreement, 9, bold=True)
    _write_bounded(page, paragraphs)
    page.add_space(3)
    if summary.new_finding:
        _draw_banner(page, summary.new_finding)


def _draw_conclusions(page: Box, sign_off: SignOffSummary) -> None:
    """The stated eyes have cards, and so have the most urgent other series, up to `_MAX_CARDS`."""
    conclusions = sorted(
        sign_off.conclusions,
        key=lambda item: -1 if item.signed.eye else get_outcome_rank(item.signed.outcome),
    )
    free_lines = int((page.height - _RESERVED_HEIGHT) / get_line_height(9))
    note_lines = free_lines // max(1, sum(bool(item.remarks) for item in conclusions[:_MAX_CARDS]))
    for item in conclusions[:_MAX_CARDS]:
        body = [Paragraph(text, note_lines) for text in item.remarks]
        draw_card(page, Card(Severity.from_outcome(item.signed.outcome), item.label, item.headline, body))
    _write_bounded(page, [item.text for item in conclusions[_MAX_CARDS:]])


def _write_bounded(page: Box, paragraphs: list[str]) -> None:
    box = replace(page, bottom=page.top - _MAX_TEXT_LINES * get_line_height(8.5))
    box.write_paragraphs(paragraphs, 8.5, _MAX_TEXT_LINES + 1)
    page.top = box.top


def _draw_banner(page: Box, text: str) -> None:
    line_count = len(wrap_text(text, page.width - 16, 11, 4, bold=True))
    banner = page.split_top(line_count * get_line_height(11) + 12)
    page.canvas.setFillColor(COLOURS[Severity.SUSPECTED][0])
    page.canvas.rect(banner.left, banner.bottom, banner.width, banner.height, stroke=0, fill=1)
    banner.add_space(6)
    banner.add_margin(8).write_text(text, 11, line_count, bold=True, grey=1)
    page.add_space(7)
