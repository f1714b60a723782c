"""The card that states one eye's result or signed conclusion."""

from collections.abc import Sequence
from typing import NamedTuple

from reportlab.lib.colors import HexColor

from ophtha_daemon.reports.pdf.box import Box, get_line_height, wrap_text
from ophtha_daemon.reports.pdf.text_layout import get_font_name
from ophtha_daemon.reports.summary import Severity

# (bar, background). There is no green, because no result excludes disease.
COLOURS = {
    Severity.SUSPECTED: (HexColor("#a3231b"), HexColor("#fbeceb")),
    Severity.UNKNOWN: (HexColor("#5b3fa6"), HexColor("#f1edfb")),  # Violet, as in the console.
    Severity.NOT_IMAGED: (HexColor("#6b6b6b"), HexColor("#ffffff")),
    Severity.NOT_SEEN: (HexColor("#8793a0"), HexColor("#f3f5f7")),
    Severity.OVERRULED: (HexColor("#b8b8b8"), HexColor("#ffffff")),
}


class Paragraph(NamedTuple):
    text: str
    max_lines: int
    is_bold: bool = False


class Card(NamedTuple):
    severity: Severity
    label: str
    headline: str
    body: Sequence[Paragraph]
    measurement: str = ""


def draw_card(page: Box, card: Card, *, is_secondary: bool = False) -> None:
    """With `is_secondary`, the label and the headline are small, as below a signed conclusion."""
    size, bold = (9, False) if is_secondary else (12, True)
    _, label, text_box = page.split_columns(20, 88, 403, gap=6)
    text_box.width -= 6
    eye_name, _, series = card.label.partition(" (")
    lines = sum(
        len(wrap_text(item.text, text_box.width, 9, item.max_lines, item.is_bold)) for item in card.body
    )
    label_lines = 2 * bool(series) + bool(card.measurement)
    frame = page.split_top(max(lines, label_lines) * get_line_height(9) + get_line_height(size) + 11)
    page.add_space(4)

    canvas, symbol, (colour, background) = page.canvas, card.severity.symbol, COLOURS[card.severity]
    canvas.setFillColor(background)
    page.set_stroke()
    canvas.rect(frame.left, frame.bottom, frame.width, frame.height, fill=1)
    canvas.setFillColor(colour)
    canvas.rect(frame.left, frame.bottom, 18 if symbol else 3, frame.height, stroke=0, fill=1)
    canvas.setFillGray(1)
    canvas.setFont(get_font_name(bold=True), 15)
    canvas.drawCentredString(frame.left + 9, frame.bottom + frame.height / 2 - 5, symbol)

    label.add_space(5)
    label.write_text(eye_name, size, bold=bold)
    label.write_text(series.removesuffix(")"), 8, lines=2)
    label.write_text(card.measurement, 9, bold=True)
    text_box.add_space(5)
    text_box.write_text(card.headline, size, bold=bold)
    for paragraph in card.body:
        text_box.write_text(paragraph.text, 9, paragraph.max_lines, paragraph.is_bold)
