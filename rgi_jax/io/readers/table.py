"""Parsing CSV and text tables with any separator, decimal mark, titles and label columns."""

import csv
import io
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.io.readers.names import mask_numbers
from rgi_jax.io.readers.text import NUMBER

HEAD_LINES = 800  # covers a table with one row for each channel, including blank rows
PROBE_LINES = 100  # lines with digits that determine the layout: more than any title has
PROBE_CHARACTERS = 400  # of a line, to detect its separator
MAX_ANNOTATED_LENGTH = 100_000  # characters: shorter text may have labels and inline comments
MAX_PROBED_LINE_LENGTH = 10_000  # characters: a longer row is a channel, with any labels first
QUOTED_CELL = re.compile(r'(?<![^,;\t\n])"[^"]*"')
INLINE_COMMENT = re.compile(r"(?<=\d)[ \t]+#[ a-z].*")
BLANK_ROW = re.compile(r'\n[ \t,;|"]*(?=\n)')
# (0.5) or 0.5- for a negative number. It counts for the layout, and is reported on parsing.
ACCOUNTING_NUMBER = re.compile(rf"(?=.*[.,])(?:\(({NUMBER.pattern})\)|({NUMBER.pattern})-)")
NUMERIC_CELL = re.compile(
    rf"{NUMBER.pattern}|[-+]?(nan|inf)|{ACCOUNTING_NUMBER.pattern}", re.ASCII | re.IGNORECASE
)
DELIMITERS = ' \t\n,;|"'
COMMENT = re.compile(r"%|//|#(?![A-Z/0]+[!?]|N/A)")  # excludes spreadsheet errors such as #VALUE!
WHITESPACE = " "  # as a separator: any run of spaces and tabs
UNIT = re.compile(r"\W*([cm]?m|in|ft|m?s|pa|v|fs)?\W*")


class Table(NamedTuple):
    """The layout of the numbers in a text.

    Attributes:
        body: The text from the first numeric row to the last.
        separator: The character between two cells.
        columns: The indices of the numeric columns.
        names: The header of each numeric column, in lower case.
        preamble: The titles and headers above the body.
    """

    body: str
    separator: str
    columns: list[int]
    names: list[str]
    preamble: str

    def count_rows(self) -> int:
        """Count the non-blank rows without parsing them."""
        return self.body.count("\n") + 1 - len(BLANK_ROW.findall(self.body))

    def load(self) -> Float[np.ndarray, "rows columns"]:
        """Parse the numbers. Empty cells are NaN in a table of `HEAD_LINES` lines or more."""
        body = self.body if self.separator == "," else self.body.replace(",", ".")
        if len(lines := _split_head(body)) < HEAD_LINES:
            return self._load_short([line for _, line in lines if _has_content(line)])
        return self._load_long(body)

    def _load_short(self, lines: list[str]) -> Float[np.ndarray, "rows columns"]:
        """Use NumPy, because pandas is slow to import and slow on rows of thousands of cells."""
        for line in lines if len(self.body) < MAX_ANNOTATED_LENGTH else ():
            if max(_find_numeric(_split_cells(line, self.separator)), default=0) > self.columns[-1]:
                raise InputError(f"the row {line.strip()[:40]!r} has more numbers than the others.")
        is_quoted = self.separator == "," and '"' in self.body
        try:
            return np.loadtxt(
                lines,
                delimiter=None if self.separator == WHITESPACE else self.separator,
                usecols=self.columns,
                converters=(lambda cell: float(cell.replace(",", "."))) if is_quoted else None,
                quotechar='"',
                comments=None,
                ndmin=2,
            )
        except ValueError as error:
            raise self._locate_error(error) from error

    def _load_long(self, body: str) -> Float[np.ndarray, "rows columns"]:
        import pandas as pd

        if "#" in body or "%" in body:
            body = re.sub(rf"\n(?:{COMMENT.pattern}).*", "", body)
        has_decimal_commas = self.separator == "," and re.search(r'"\s*[-+]?\d*,\d', body[:100_000])
        try:
            values = pd.read_csv(
                io.BytesIO(body.encode()),
                sep=r"\s+" if self.separator == WHITESPACE else self.separator,
                decimal="," if has_decimal_commas else ".",
                header=None,
                usecols=self.columns,
                dtype=float,
                skipinitialspace=" " in body,  # this option slows the parser by a third
            ).to_numpy()
        except ValueError as error:
            raise self._locate_error(error) from error
        if np.isnan(values[:, 0]).any():
            return values[~np.isnan(values).all(axis=1)]
        return values

    def _locate_error(self, error: ValueError) -> InputError:
        """Build an error that names the first cell that is not a number."""
        for number, line in enumerate(io.StringIO(self.body), self.preamble.count("\n") + 1):
            cells = _split_cells(line, self.separator, None) if _has_content(line) else []
            for column in self.columns if cells else ():
                if problem := _describe_invalid_cell("".join(cells[column : column + 1])):
                    return InputError(f"line {number}, column {column + 1} is {problem}.")
        return InputError(f"the rows cannot be parsed as numbers ({str(error)[:80].strip()}).")


def find_table(text: str) -> Table | None:
    """Detect the layout of the numbers in `text`, or return None if it has no numeric rows."""
    if len(text) < MAX_ANNOTATED_LENGTH:
        text = INLINE_COMMENT.sub("", QUOTED_CELL.sub(lambda m: m[0].replace("\n", " "), text))
    head = [(offset, line) for offset, line in _split_head(text) if _has_content(line)]
    probes = [line for _, line in head if re.search(r"\d", line)][:PROBE_LINES]
    if not probes:
        return None
    separator = Counter(map(_detect_separator, probes)).most_common(1)[0][0]
    has_long_rows = len(probes[-1]) > MAX_PROBED_LINE_LENGTH
    probes = probes[-1:] if has_long_rows else probes
    layouts = Counter(_find_numeric(_split_cells(line, separator)) for line in probes)
    columns = list(max(layouts, key=lambda layout: layouts[layout] * len(layout)))
    if not columns:
        return None
    if has_long_rows:
        row = probes[-1].rstrip(DELIMITERS).lstrip(WHITESPACE)
        width = len(row.split() if separator == WHITESPACE else _split_cells(row, separator, None))
        columns += range(columns[-1] + 1, width)

    def is_data_row(line: str) -> bool:
        cells = _split_cells(line, separator)
        probed = [cells[column] for column in columns[:PROBE_LINES] if column < len(cells)]
        return 2 * len(_find_numeric(probed)) > len(columns[:PROBE_LINES])

    first = next(index for index, (_, line) in enumerate(head) if is_data_row(line))
    if first + 1 < len(head) and _is_index_header(_split_cells(head[first][1], separator)):
        first += 1
    start, end = head[first][0], len(text)
    for _ in range(HEAD_LINES):  # strip the footer: trailing lines with no numeric cell
        newline = text.rfind("\n", start, end)
        if newline < 0 or _find_numeric(_split_cells(text[newline + 1 : end], separator)):
            break
        end = newline
    preamble = text[:start]
    if first and separator != WHITESPACE:
        columns = _add_empty_columns(columns, head[first - 1][1], head[first][1], separator)
    names = _parse_header(preamble, separator, columns)
    return Table(text[start:end], separator, columns, names, preamble)


def is_index_sequence(values: Float[np.ndarray, "rows"]) -> bool:
    """Return whether `values` are consecutive integers from 0 or 1."""
    return len(values) > 2 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _describe_invalid_cell(cell: str) -> str:
    """Return why `cell` is not a number, or "" if it is one."""
    if match := ACCOUNTING_NUMBER.fullmatch(cell):
        return (
            f"{cell[:40]!r}, in accounting notation. If it means -{(match[1] or match[2])[:40]}, "
            "save the table with leading minus signs instead of parentheses or trailing ones"
        )
    if NUMERIC_CELL.fullmatch(cell):
        return ""
    return f"{cell[:40]!r}, not a number" if cell else "empty"


def _split_head(text: str) -> list[tuple[int, str]]:
    """Return the offset and content of the first `HEAD_LINES` lines, without scanning the rest."""
    lines: list[tuple[int, str]] = []
    start = 0
    while start < len(text) and len(lines) < HEAD_LINES:
        end = text.find("\n", start) % (len(text) + 1)
        lines.append((start, text[start:end]))
        start = end + 1
    return lines


def _has_content(line: str) -> bool:
    content = line.lstrip(DELIMITERS)
    return bool(content) and not COMMENT.match(content)


def _detect_separator(line: str) -> str:
    line = line[:PROBE_CHARACTERS].strip()
    for separator in ";|":
        if separator in line:
            return separator
    tokens = [
        token.strip('"') for token in line.split() if "," in token and re.search(r"\d", token)
    ]
    complete_tokens = tokens[:-1] or tokens  # the last may be truncated
    if " , " in line or not all(map(NUMERIC_CELL.fullmatch, complete_tokens)):
        return ","
    return "\t" if "\t" in line else WHITESPACE


def _split_cells(
    line: str, separator: str, limit: int | None = MAX_PROBED_LINE_LENGTH
) -> list[str]:
    """Return the complete cells within the first `limit` characters of `line`."""
    if limit and len(line) > limit:
        return _split_cells(line[:limit], separator)[:-1]
    if separator == WHITESPACE:
        line = line.replace("\t", " ").strip()
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # a cell of over 128 kB
        return [line]
    return [cell.strip() for cell in cells]


def _find_numeric(cells: list[str]) -> tuple[int, ...]:
    return tuple(index for index, cell in enumerate(cells) if NUMERIC_CELL.fullmatch(cell))


def _is_index_header(cells: list[str]) -> bool:
    """Detect the header that pandas gives unnamed columns. A row 1, 2, 3 may be a position."""
    numbers = [cells[index] for index in _find_numeric(cells)]
    if len(numbers) < 3 or not all(map(str.isdigit, numbers)) or numbers == ["1", "2", "3"]:
        return False
    return is_index_sequence(np.array(numbers, float))


def _add_empty_columns(columns: list[int], header: str, row: str, separator: str) -> list[int]:
    """Add empty columns that are named like the numeric ones, so that no channel index shifts."""
    pairs = list(zip(_split_cells(header, separator), _split_cells(row, separator), strict=False))
    series = {mask_numbers(name) for name, cell in pairs if name and NUMERIC_CELL.fullmatch(cell)}
    empty = (i for i, (name, cell) in enumerate(pairs) if not cell and mask_numbers(name) in series)
    return sorted({*columns, *empty})


def _parse_header(preamble: str, separator: str, columns: list[int]) -> list[str]:
    """Return the names of `columns`, joined with their units if those are in a second row."""
    names = [""] * len(columns)
    lines = preamble.casefold().split("\n")
    for line in reversed([line.lstrip("#%/") for line in lines if line.strip(DELIMITERS)][-2:]):
        if separator == WHITESPACE:
            line = re.sub(r"\s+(?=[(\[])", "", line)
        cells = _split_cells(line, separator)
        if len(cells) <= columns[-1] or (separator == WHITESPACE and len(cells) > columns[-1] + 2):
            break
        names = [f"{cells[i]} {name}".strip() for i, name in zip(columns, names, strict=True)]
        if not all(map(UNIT.fullmatch, names)):
            break
    return names
