"""The page layout, from the top: patient, sign-offs, changes, result cards, evidence panels and footer."""

import datetime
import io
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence

from reportlab import rl_config
from reportlab.lib.pagesizes import A4
from reportlab.pdfgen.canvas import Canvas

from ophtha_daemon.core.results import MANUFACTURER
from ophtha_daemon.reports import messages
from ophtha_daemon.reports.measurement_messages import format_asymmetry
from ophtha_daemon.reports.pdf.box import MUTED_GREY, TEXT_GREY, Box, get_line_height, wrap_text
from ophtha_daemon.reports.pdf.cards import Card, Paragraph, draw_card
from ophtha_daemon.reports.pdf.panel import MIN_PANEL_HEIGHT, draw_panels
from ophtha_daemon.reports.pdf.sign_offs import draw_sign_offs
from ophtha_daemon.reports.pdf.text_layout import get_font_name, measure_text
from ophtha_daemon.reports.study import StudyContext
from ophtha_daemon.reports.summary import EyeSummary, Summary

# ASCII85 enlarges streams, and reportlab encodes it in pure Python.
rl_config.useA85 = 0

# reportlab shares one file position per font between threads.
_FONT_LOCK = threading.Lock()

_MARGIN = 36
_MAX_CARD_HEIGHT = 130
_MAX_CHANGE_LINES = 4
_MIN_RESULTS_HEIGHT = 420
_FOOTER_SIZE = 7
_NOTE_SIZES = (8.5, 7.5, 6.5, 5.5)
_MAX_NOTE_LINES = 100


def draw_page(summary: Summary, study: StudyContext) -> bytes:
    with _FONT_LOCK:
        canvas = Canvas(io.BytesIO(), A4, pageCompression=1, lang="en", initialFontName=get_font_name())
        canvas.setTitle(summary.format_title("report"))
        canvas.setAuthor(MANUFACTURER)
        canvas.setCreator(MANUFACTURER)
        canvas.setSubject(messages.SIGNED_USE if summary.report.is_verified else messages.INTENDED_USE)
        page = _start_page(canvas, summary, study)
        if summary.sign_offs:
            draw_sign_offs(page, summary)
            if page.height < _MIN_RESULTS_HEIGHT:
                page.write_text("The result of the model is on the next page.", 9)
                canvas.showPage()
                page = _start_page(canvas, summary, study)
        if summary.changes:
            _draw_changes(page, summary.changes)
        if summary.sign_offs:
            page.write_text("Result of the model", 10, bold=True)
            page.add_space(3)
        _draw_results(page, summary)
        draw_panels(page, summary)
        return canvas.getpdfdata()


def _start_page(canvas: Canvas, summary: Summary, study: StudyContext) -> Box:
    page = Box(canvas, _MARGIN, A4[1] - _MARGIN, A4[0] - 2 * _MARGIN, _MARGIN - 8)
    _draw_footer(page, summary)
    _draw_heading(page, summary)
    _draw_patient(page, summary, study)
    return page


def _draw_heading(page: Box, summary: Summary) -> None:
    if summary.is_demonstration:
        banner = page.split_top(22)
        page.canvas.setFillGray(TEXT_GREY)
        page.canvas.rect(banner.left, banner.bottom, banner.width, banner.height, stroke=0, fill=1)
        banner.add_space(5)
        banner.add_margin(8).write_text(messages.DEMONSTRATION, 10, bold=True, grey=1)
        page.add_space(8)
    report = summary.report
    created = report.created_at.astimezone()
    revision_text = f"Revision {report.revision}, made {messages.format_date(created)} {created:%H:%M %Z}"
    text_width = measure_text(revision_text, 8.5) + 1
    title, origin = page.split_top(26).split_columns(page.width - text_width, text_width, gap=0)
    document_type = "Signed" if report.is_verified else "Updated" if report.sign_off else "Automated"
    title.write_text(f"{document_type} assessment for {messages.DISEASES[report.task]}", 15, bold=True)
    origin.add_space(6.5)
    origin.write_text(revision_text, 8.5, grey=MUTED_GREY)
    page.draw_rule()


def _draw_patient(page: Box, summary: Summary, study: StudyContext) -> None:
    values = study.attributes
    issuer, birth_date = study.issuer_name, values["PatientBirthDate"]
    name = messages.format_person_name(values["PatientName"])
    page.add_space(6)
    page.write_text(name or "Name not recorded", 13, lines=2, bold=True)
    page.add_space(3)
    fields = {
        f"Patient ID ({issuer})" if issuer else "Patient ID": values["PatientID"],
        "Born": birth_date and messages.format_date(datetime.date.fromisoformat(birth_date)),
        "Sex": values["PatientSex"],
        "Exam date": messages.format_date(summary.report.date) if summary.report.date else "",
        "Accession number": values["AccessionNumber"],
    }
    cells = page.split_columns(5.6, 2.3, 2.3, 2.3, 3.8)
    for cell, (label, value) in zip(cells, fields.items(), strict=True):
        cell.write_text(label, 7, grey=MUTED_GREY)
        grey = TEXT_GREY if value else MUTED_GREY
        cell.write_text(value or "not recorded", 10, lines=3, bold=bool(value), grey=grey)
    page.top = min(cell.top for cell in cells) - 3
    device, institution = page.split_columns(11, 6.5)
    devices = "; ".join(summary.evidence.list_devices())
    device.write_text(f"Device: {devices or 'not recorded'}", 8, lines=2)
    institution.write_text(f"Institution: {values['InstitutionName'] or 'not recorded'}", 8, lines=2)
    page.top = min(device.top, institution.top) - 7


def _draw_changes(page: Box, changes: Sequence[str]) -> None:
    cause, *eyes = changes
    inside = page.add_margin(8)
    inside.add_space(5)
    inside.write_text(cause, 9.5, lines=2, bold=True)
    inside.bottom = inside.top - _MAX_CHANGE_LINES * get_line_height(8.5)
    inside.write_paragraphs(eyes, 8.5, max_lines=2)
    frame = page.split_top(page.top - inside.top + 5)
    page.set_stroke(TEXT_GREY, 0.8)
    page.canvas.rect(frame.left, frame.bottom, frame.width, frame.height)
    page.add_space(7)


def _draw_results(page: Box, summary: Summary) -> None:
    """Notes take precedence over further cards and over panels, and shrink rather than overflow."""
    notes = _list_notes(summary.eyes)
    heights = {size: page.measure_paragraphs(notes, size, _MAX_NOTE_LINES) for size in _NOTE_SIZES}
    _draw_cards(page, summary, heights[_NOTE_SIZES[0]] + MIN_PANEL_HEIGHT)
    if summary.vcdr_asymmetry is not None:
        page.write_text(format_asymmetry(summary.vcdr_asymmetry), 9)
    size = next((size for size in _NOTE_SIZES if heights[size] <= page.height), _NOTE_SIZES[-1])
    page.write_paragraphs(notes, size, _MAX_NOTE_LINES)
    page.add_space(7)


def _list_notes(eyes: Sequence[EyeSummary]) -> list[str]:
    """Return one paragraph per set of results that share notes, so that no note is repeated."""
    labels = defaultdict(list)
    for eye in eyes:
        for note in dict.fromkeys(eye.result.finding.notes if eye.result else ()):
            labels[note].append(eye.label)
    paragraphs = defaultdict(list)
    for note, names in labels.items():
        is_universal = len(names) == sum(eye.result is not None for eye in eyes)
        if len(names) > 1 and is_universal:
            subject = "Both eyes" if len(eyes) == 2 else "All results"
        else:
            subject = (
                ", ".join(names)
                if len(names) <= 3
                else f"{', '.join(names[:2])} and {len(names) - 2} more series"
            )
        paragraphs[subject].append(messages.format_sentence(note))
    return [f"{subject}: {' '.join(notes)}" for subject, notes in paragraphs.items()]


def _draw_cards(page: Box, summary: Summary, reserved_height: float) -> None:
    """Draw both eyes and the most urgent series without laterality, then more above `reserved_height`."""
    eyes, remaining = summary.eyes, list(summary.eyes)
    while remaining and (len(eyes) - len(remaining) < 3 or page.height > reserved_height + _MAX_CARD_HEIGHT):
        eye = remaining.pop(0)
        draw_card(page, _build_card(eye), is_secondary=bool(summary.sign_offs) and not eye.is_new_finding)
    if remaining:
        counts = Counter(messages.format_headline(eye.result.finding) for eye in remaining if eye.result)
        outcomes = "; ".join(f'{count} "{headline}"' for headline, count in counts.items())
        text = f"{len(remaining)} more series, eye not stated: {outcomes}. See the structured report."
        page.write_text(text, 9, lines=3, bold=True)


def _build_card(eye: EyeSummary) -> Card:
    body = [Paragraph(messages.format_sentence(eye.limits), 2, eye.is_overruled)]
    body += (Paragraph(line, 5) for line in eye.reason_lines)
    if eye.trend and eye.disc:
        body.append(Paragraph(eye.trend, 2, any(prior.is_changed for prior in eye.priors)))
    measurement = f"vCDR {eye.disc.vcdr.value:.2f}" if eye.disc else ""
    return Card(eye.severity, eye.label, eye.headline, body, measurement)


def _draw_footer(page: Box, summary: Summary) -> None:
    """Call this first: it reserves its space, so that other content cannot displace it."""
    intended_use, *others = (remark.text for remark in summary.remarks)
    name, version, parameters = summary.algorithm
    identity = f"Algorithm: {name[:80]}, version {version}. {'. '.join(parameters)}."
    paragraphs = [(" ".join(others), 3, TEXT_GREY), (identity, 4, MUTED_GREY)]
    lines = sum(len(wrap_text(text, page.width, _FOOTER_SIZE, limit)) for text, limit, _ in paragraphs)
    height = lines * get_line_height(_FOOTER_SIZE) + get_line_height(7.5) + 6
    footer = Box(page.canvas, page.left, page.bottom + height, page.width, page.bottom)
    page.bottom = footer.top + 2
    footer.draw_rule()
    footer.add_space(4)
    footer.write_text(intended_use, 7.5, bold=True)
    footer.add_space(1)
    for text, limit, grey in paragraphs:
        footer.write_text(text, _FOOTER_SIZE, limit, grey=grey)
