"""Reads tables from CSV files and xlsx workbooks, tolerating common variations in format."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path

from dateutil import parser as date_parser

from ophtha_daemon.datasets.name_parsing import normalise_text, to_token
from ophtha_daemon.models.errors import OphthaError

SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm")
UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".numbers")
_COLUMNS = {
    **{name: name for name in ("patient", "eye", "date", "label", "split", "fundus", "oct", "image")},
    **{name: name for name in ("mask", "vcdr", "device", "age", "sex")},
    **{name: name for name in ("data", "non", "early", "midadvanced")},
    "patientid": "patient",
    "laterality": "eye",
    "examdate": "date",
    "studydate": "date",
    "casepseudonym": "case",
    "octregion": "oct_region",
    "yearssincebaseline": "years_since_baseline",
}
"""Column names by header token."""
_FALLBACK_COLUMNS = {"gender": "sex", "camera": "device"}
"""Used if no other header has the column."""
_MAX_HEADER_ROW = 100
_FAILED_FORMULAS = {"#n/a", "#ref!", "#value!", "#div/0!", "#name?", "#num!", "#null!", "#spill!", "#error!"}
_NULL_VALUES = {"na", "n/a", "nan", "null", "-", "--", "\N{EN DASH}", "\N{EM DASH}", *_FAILED_FORMULAS}


@dataclass(frozen=True)
class Row:
    location: str
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def build_error(self, cause: str) -> OphthaError:
        return OphthaError(f"{self.location}: {cause}")


@dataclass(frozen=True)
class Sheet:
    path: Path
    columns: frozenset[str]
    rows: list[Row]
    mapped_columns: frozenset[str] = frozenset()
    """The columns that were found under a header that the caller specified."""


@dataclass(frozen=True)
class Grid:
    path: Path
    name: str
    rows: list[list[str]]


def read_grids(path: Path) -> list[Grid]:
    """Return a workbook's visible worksheets, or a text file's cells for every delimiter that it contains."""
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise OphthaError(f"{path} has the unsupported format {path.suffix}. Save it as xlsx or CSV.")
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return [Grid(path, name, rows) for name, rows in _read_worksheets(path)]
    try:
        text = path.read_text(encoding="utf-8-sig")
        delimiters = (delimiter for delimiter in ",;\t|" if delimiter in text)
        readers = (csv.reader(io.StringIO(text), delimiter=d, skipinitialspace=True) for d in delimiters)
        return [Grid(path, path.name, list(reader)) for reader in readers]
    except UnicodeDecodeError as error:
        raise OphthaError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" or as xlsx.') from error
    except (csv.Error, OSError) as error:
        raise OphthaError(f"{path} cannot be read as CSV: {error}.") from error


def _read_worksheets(path: Path) -> Iterator[tuple[str, list[list[str]]]]:
    import openpyxl  # Slow to import, and `analyze` reads no workbook.

    try:
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(path, data_only=True)
    except Exception as error:  # A damaged workbook fails in zip, XML or openpyxl's own code.
        raise OphthaError(f"{path} cannot be read as a workbook ({error}). Save it again as xlsx.") from error
    pages = [page for page in book.worksheets if page.sheet_state == "visible"]
    for page in pages:
        grid = [["" if value is None else str(value) for value in row] for row in page.values]
        for merged in page.merged_cells.ranges:
            for row in grid[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
        yield f"{path.name} ({page.title})" if len(pages) > 1 else path.name, grid


def name_columns(cells: Sequence[str], headers: Mapping[str, str]) -> list[str | None]:
    """Return the column name of every header cell. `headers`, by column name, override the default ones."""
    tokens = list(map(to_token, cells))
    names: list[str | None] = [None] * len(cells)
    for columns in (
        {to_token(header): name for name, header in headers.items()},
        _COLUMNS,
        _FALLBACK_COLUMNS,
    ):
        used = set(names)
        for index, token in enumerate(tokens):
            if not names[index] and columns.get(token) not in used:
                names[index] = columns.get(token)
    return names


def parse_grid(grid: Grid, headers: Mapping[str, str], is_header: Callable[[set[str]], bool]) -> Sheet | None:
    """Return the rows below the first row whose column names satisfy `is_header`."""
    header: list[str | None] = []
    header_tokens: set[str] = set()
    rows = []
    for number, cells in enumerate(grid.rows, 1):
        location = f"{grid.name}, row {number}"
        if not header:
            if number > _MAX_HEADER_ROW:
                break
            named = name_columns(cells, headers)
            if is_header(set(known := [column for column in named if column])):
                if repeated := [column for column in known if known.count(column) > 1]:
                    raise OphthaError(
                        f'{location}: there are two "{repeated[0]}" columns. Remove or rename one.'
                    )
                header, header_tokens = named, set(map(to_token, cells))
            continue
        pairs = [(column, cell.strip()) for column, cell in zip(header, cells, strict=False) if column]
        if (
            all(to_token(cell) in header_tokens for _, cell in pairs)
            and name_columns(cells, headers) == header
        ):
            continue
        if any("\n" in cell for _, cell in pairs):
            raise OphthaError(f"{location}: a cell spans several lines. Is a closing quote missing?")
        values = {column: "" if normalise_text(cell) in _NULL_VALUES else cell for column, cell in pairs}
        if any(values.values()):
            rows.append(Row(location, values))
    mapped = frozenset(name for name, text in headers.items() if to_token(text) in header_tokens)
    return Sheet(grid.path, frozenset(filter(None, header)), rows, mapped) if header else None


def parse_exam_dates(rows: Sequence[Row]) -> list[str]:
    """Return the date of each row in a canonical format, or an empty string if it has none.

    Dates only separate a patient's exams, so 01/02/2026 is rejected only if its ambiguity affects grouping.
    """
    texts = {row["date"]: row for row in reversed(rows) if row["date"]}
    candidates = {text: (_parse_date(row, True), _parse_date(row, False)) for text, row in texts.items()}
    starts_with_day = {
        int(match[1]) > 12
        for text in texts
        if (match := re.match(r"(\d\d?)\D(\d\d?)\D", text)) and max(int(match[1]), int(match[2])) > 12
    }
    if len(starts_with_day) == 1:
        index = 0 if starts_with_day.pop() else 1
        return [str(candidates[row["date"]][index]) if row["date"] else "" for row in rows]

    first_rows: dict[tuple[str, date], Row] = {}
    dates = []
    for row in rows:
        both = candidates.get(row["date"], ())
        for day in both:
            other = first_rows.setdefault((normalise_text(row["patient"]), day), row)
            # 01/02 and 02/01 are different days in either field order.
            if set(candidates[other["date"]]) != set(both):
                raise row.build_error(
                    f'"{row["date"]}" may or may not be the same day as "{other["date"]}" '
                    f"({other.location}). Write dates as year-month-day."
                )
        dates.append(" or ".join(map(str, dict.fromkeys(both))))
    return dates


def _parse_date(row: Row, day_first: bool) -> date:
    text = normalise_text(row["date"])
    try:
        if re.fullmatch(r"\d{5}(\.\d+)?", text):
            from openpyxl.utils.datetime import from_excel

            return from_excel(float(text)).date()
        day_first = day_first and not re.match(r"\d{4}", text)
        # A missing field is taken from the default, so an incomplete date yields two values and fails.
        (day,) = {
            date_parser.parse(text, default=default, dayfirst=day_first, ignoretz=True).date()
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        }
    except (ValueError, OverflowError) as error:
        raise row.build_error(f'"{row["date"]}" is not a date. Write it as year-month-day.') from error
    return day
