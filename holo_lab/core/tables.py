"""The reader for tables of numbers in text files, in the dialects that people and spreadsheets save."""

import csv
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from holo_lab.core.errors import InputError
from holo_lab.core.text_files import read_text_file

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".dat")
_MAX_HEADER_LINE_COUNT = 50
_SEPARATORS = ("\t", ";", "|", ",", None)
"""None stands for runs of whitespace."""
_COMMA_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_POINT_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d?\.\d{3}")
_GROUPED_NUMBER_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}([ '\u2019\u00a0\u202f.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_DECIMAL_COMMA_PATTERN = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
_MISSING_VALUE_PATTERN = re.compile(r"#\S+|n[/.]?a\.?|null|none", re.IGNORECASE)
_UNIT_PATTERN = re.compile(r"[(\[]?([^\W\d]{1,7}|-|a\.u\.|%|)[)\]]?")
_ASCII_EQUIVALENTS = {ord("−"): "-", **{code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}}
"""For the minus sign, and for full-width characters."""
_SUMMARY_LABEL_PATTERN = re.compile(
    r"(mean|average|avg|median|sd|std|st(an)?d(ard)?\W*dev\w*|stdev|min(imum)?|max(imum)?|(grand |sub)?totals?"
    r"|sum|count|mittelwert|summe|gesamt|moyenne|somme|promedio)[.:]?",
    re.IGNORECASE,
)
_COMMENT_PATTERN = re.compile(r"\s*#(?!N/?[ADV]\b|[A-Z/0]+[!?])")
"""It excludes a spreadsheet's error values, such as #N/A and #DIV/0!."""


class TableRow(NamedTuple):
    """The cells of one line, and their values: None for a cell that is not a number."""

    line_number: int
    cells: list[str]
    values: list[float | None]


@dataclass(frozen=True)
class ParsedTable:
    """A text file split into a header, data rows, and the text around them."""

    path: Path
    titles: list[str]
    """The header's cells. Empty unless `read_table` found a header with its `key_columns`."""
    rows: list[TableRow]
    captions: list[str]
    """The lines above and below `rows`, other than comments."""
    annotations: list[str]
    """Every line that is not in `rows`, comments included."""
    separator: str | None
    summary_rows: list[TableRow]
    """Rows below the header that hold statistics of `rows`, such as their mean."""

    def parse_matrix(self) -> np.ndarray:
        """Return all values as (rows, columns). Every cell must be a number, and all rows must be equally long.

        A first row and a first column that both count from 0 or 1, beside a corner of text, are labels and are dropped.
        """
        if not self.rows:
            raise InputError(f"{self.path} holds no matrix of numbers. Give one row of values on each line.")
        self._check_number_format()
        rows = _drop_index_labels(self.rows)
        column_count = len(rows[len(rows) // 2].cells)
        for line_number, cells, values in rows:
            if None in values:
                raise InputError(
                    f'{self.path}, line {line_number}: "{cells[values.index(None)][:30]}" is not a number. '
                    "Give every cell a value, with no row or column labels."
                )
            if len(values) != column_count:
                raise InputError(
                    f"{self.path}, line {line_number}: {len(values)} values, where other rows have {column_count}. "
                    "Correct that row."
                )
        return np.array([row.values for row in rows])

    def parse_columns(self, indices: Mapping[str, int], defaults: Mapping[str, float | None]) -> np.ndarray:
        """Return finite values (rows, names) for the names in `defaults`, from the columns that `indices` gives them.

        An empty cell or an absent column takes the name's default, and is an error if that is None.
        """
        self._check_number_format(indices.values())
        matrix = np.empty((len(self.rows), len(defaults)))
        for output, (line_number, cells, values) in zip(matrix, self.rows, strict=True):
            if len(cells) > len(self.titles):
                raise InputError(
                    f"{self.path}, line {line_number}: {len(cells)} values under {len(self.titles)} titles. "
                    "Name every column, and use decimal points."
                )
            for position, (name, default) in enumerate(defaults.items()):
                index = indices.get(name, len(cells))
                cell = cells[index] if index < len(cells) else ""
                value = values[index] if cell else default
                if value is None or not np.isfinite(value):
                    raise InputError(f'{self.path}, line {line_number}: {name} is "{cell[:30]}". Give a finite number.')
                output[position] = value
        return matrix

    def _check_number_format(self, indices: Collection[int] | None = None) -> None:
        """Raise if a comma or point in the columns at `indices`, by default all, may be a thousands separator."""
        commas = list(_iter_numbers(self.rows, ",", indices))
        if not commas and not all(
            _POINT_THOUSANDS_PATTERN.fullmatch(cell) for _, _, cell in _iter_numbers(self.rows, ".", indices)
        ):
            return
        points = list(_iter_numbers(self.rows, ".", indices))
        if commas and points:
            raise InputError(
                f'{self.path} has both "{commas[0][2]}" on line {commas[0][0]} and "{points[0][2]}" on line '
                f"{points[0][0]}. Remove the thousands separators."
            )
        if commas and all(_COMMA_THOUSANDS_PATTERN.fullmatch(cell) for _, _, cell in commas):
            raise InputError(
                f'{self.path}, line {commas[0][0]}: "{commas[0][2]}" may have a decimal comma or thousands separator. '
                "Save it with decimal points, and no thousands separators."
            )
        if points:
            columns = {index for _, index, _ in points}
            has_hundreds = any(re.fullmatch(r"-?\d{3}", cell) for _, _, cell in _iter_numbers(self.rows, "", columns))
            if self.separator == ";" or has_hundreds:
                line_number, _, cell = points[0]
                raise InputError(
                    f'{self.path}, line {line_number}: "{cell}" may have a decimal point or thousands separator. '
                    f"Write {cell.replace('.', '')} or {cell}0."
                )


def read_table(
    path: Path, key_columns: Collection[str] = (), max_line_count: int | None = None, is_vector: bool = False
) -> ParsedTable:
    """Read a table whose cells are separated by tabs, semicolons, bars, commas or spaces.

    Args:
        path: The file. Decimal commas are accepted, and lines that start with # are comments.
        key_columns: Lowercase names. The first line with a title for each of them is the header.
        max_line_count: The limit on non-empty lines.
        is_vector: Whether one row or one column is expected, so that a line such as 1,05 is one number.
    """
    text = read_text_file(path).translate(_ASCII_EQUIVALENTS)
    lines = {number: line for number, line in enumerate(text.splitlines(), 1) if line.strip()}
    if max_line_count is not None and len(lines) > max_line_count:
        raise InputError(f"{path} has {len(lines):,} lines; the limit is {max_line_count:,}. Shorten it.")
    try:
        header = _find_header(lines, key_columns) if key_columns else None
        header_line_number, separator, titles = header or (0, _detect_separator(lines), [])
        if is_vector and separator == "," and _is_decimal_comma_column(path, lines):
            separator = ";"
        rows = [_parse_row(number, cells) for number, line in lines.items() if (cells := _split_cells(line, separator))]
        key_indices = [index for index, title in enumerate(titles) if split_title(title)[0] in key_columns]
        if header and 0 not in key_indices:
            body_lines = {number: line for number, line in lines.items() if number > header_line_number}
            rows = sorted(rows + _find_hash_labelled_rows(path, body_lines, separator, key_indices))
    except csv.Error as error:
        raise InputError(f"Cannot read {path} as a table ({error}). Give one row of values on each line.") from error
    summary_rows: list[TableRow] = []
    if header:
        body = [row for row in rows if row.line_number > header_line_number and row.cells != titles]
        if len(body) > 1 and _is_caption(body[0]) and all(map(_UNIT_PATTERN.fullmatch, body[0].cells)):
            units = [cell.replace("a.u.", "") for cell in body.pop(0).cells]
            titles = [f"{title} {unit}".strip() for title, unit in zip_longest(titles, units, fillvalue="")]
        while body and _is_caption(body[-1]):
            body.pop()
        body, summary_rows = _split_summary_rows(path, body, key_indices)
    else:
        body = _select_numeric_block(rows)
    body_numbers = {row.line_number for row in body}
    return ParsedTable(
        path=path,
        titles=titles,
        rows=body,
        captions=[lines[row.line_number] for row in rows if row.line_number not in body_numbers],
        annotations=[line for number, line in lines.items() if number not in body_numbers],
        separator=separator,
        summary_rows=summary_rows,
    )


def split_title(title: str) -> list[str]:
    """Return the lowercase words of a column's `title`. The first, which may be empty, is the column's name."""
    return re.findall(r"[^\W_]+", title.casefold()) or [""]


def _is_decimal_comma_column(path: Path, lines: dict[int, str]) -> bool:
    """Return whether `lines` are several numbers with decimal commas, as opposed to comma-separated columns."""
    cells = [line.strip() for line in lines.values() if re.fullmatch(r"[-+\d.,eE\s]*\d[\s,]*", line)]
    if len(cells) < 2 or not all(map(_DECIMAL_COMMA_PATTERN.fullmatch, cells)):
        return False
    pairs = [cell.split(",") for cell in cells]
    if all(len(pair) == 2 for pair in pairs) and _is_index_sequence([float(pair[0]) for pair in pairs]):
        raise InputError(
            f'{path}: "{cells[0]}" may have a decimal comma, or be an index and a value. '
            "Give one value on each line, with a decimal point."
        )
    return True


def _find_hash_labelled_rows(
    path: Path, lines: dict[int, str], separator: str | None, key_indices: list[int]
) -> list[TableRow]:
    """Return the rows of `lines` whose first cell is a label such as #2. They would otherwise be comments."""
    first_cells = (cells[0] for line in lines.values() if (cells := _split_cells(line, separator)))
    if any(_parse_number(cell) is not None for cell in first_cells):  # in a column of numbers, # disables a row
        return []
    rows = []
    for number, line in lines.items():
        if not (_COMMENT_PATTERN.match(line) and re.match(r"\s*#\w", line)):
            continue
        label, *cells = _split_cells(line.lstrip()[1:], separator)
        row = _parse_row(number, [f"#{label}", *cells])
        if all(index < len(row.values) and row.values[index] is not None for index in key_indices):
            if not label.isdigit():
                raise InputError(
                    f'{path}, line {number}: "#{label[:30]}" may be a label or start a comment. '
                    "Remove the # from a label, or put a space after it for a comment."
                )
            rows.append(row)
    return rows


def _split_summary_rows(
    path: Path, rows: list[TableRow], key_indices: list[int]
) -> tuple[list[TableRow], list[TableRow]]:
    """Return (data rows, rows labelled as a statistic). In the key columns, the latter must be such statistics."""
    labels = {
        row.line_number: cell
        for row in rows
        for cell, value in zip(row.cells, row.values, strict=True)
        if value is None and _SUMMARY_LABEL_PATTERN.fullmatch(cell)
    }
    data_rows = [row for row in rows if row.line_number not in labels]
    summary_rows = [row for row in rows if row.line_number in labels]
    for index in key_indices if summary_rows else ():
        column = np.array([value for row in data_rows for value in row.values[index : index + 1] if value is not None])
        statistics = [len(column)]
        if len(column) > 1:
            functions = (np.mean, np.median, np.std, np.min, np.max, np.sum)
            statistics += [column.std(ddof=1), *(function(column) for function in functions)]
        for row in summary_rows:
            value = row.values[index] if index < len(row.values) else None
            if value is not None and not np.isclose(value, statistics, rtol=0, atol=0.51).any():
                raise InputError(
                    f'{path}, line {row.line_number}: the row "{labels[row.line_number]}" may be data or a summary of '
                    "the other rows. Delete it, or change its label."
                )
    return data_rows, summary_rows


def _drop_index_labels(rows: list[TableRow]) -> list[TableRow]:
    corner, *column_labels = rows[0].values
    if corner is None and _is_index_sequence(column_labels) and _is_index_sequence([row.values[0] for row in rows[1:]]):
        return [TableRow(number, cells[1:], values[1:]) for number, cells, values in rows[1:]]
    return rows


def _is_index_sequence(values: list[float | None]) -> bool:
    return len(values) > 1 and any(values == list(range(start, start + len(values))) for start in (0, 1))


def _find_header(lines: dict[int, str], key_columns: Collection[str]) -> tuple[int, str | None, list[str]] | None:
    """Return the header's line number, its separator and its titles."""
    for number, line in list(lines.items())[:_MAX_HEADER_LINE_COUNT]:
        for separator in _SEPARATORS:
            # In titles separated by spaces, a unit in brackets belongs to the preceding word.
            titles = _split_cells(re.sub(r"(?<! ) +(?=[(\[])", "", line).lstrip("# "), separator)
            if not set(key_columns) <= {split_title(title)[0] for title in titles}:
                continue
            if separator:
                return number, separator, _split_cells(line.lstrip("# "), separator)
            # A sentence can contain the names too, so numbers must follow.
            following = (_split_cells(text, None) for other, text in lines.items() if other > number)
            first_row = next(filter(None, following), None)
            if first_row is None or sum(_parse_number(cell) is not None for cell in first_row) >= 2:
                return number, None, titles
    return None


def _detect_separator(lines: dict[int, str]) -> str | None:
    """Infer the separator from the middle line that is not a comment, which is the least likely to be a caption."""
    candidates = [line for line in lines.values() if not _COMMENT_PATTERN.match(line)]
    line = candidates[len(candidates) // 2] if candidates else ""
    separator = next((mark for mark in "\t;|" if mark in line), None)
    return "," if separator is None and "," in line and not re.search(r"\d +[-+]?\d", line) else separator


def _is_caption(row: TableRow) -> bool:
    """Return whether `row` has no number, and no marker of a missing number such as n/a or #DIV/0!."""
    return all(value is None for value in row.values) and not any(map(_MISSING_VALUE_PATTERN.fullmatch, row.cells))


def _select_numeric_block(rows: list[TableRow]) -> list[TableRow]:
    """Drop leading and trailing captions: rows with no number, or with text and fewer cells than the data."""
    column_count = len(rows[len(rows) // 2].cells) if rows else 0
    indices = [
        index
        for index, row in enumerate(rows)
        if None not in row.values
        or (len(row.cells) >= column_count and not _is_caption(row) and (column_count > 1 or len(row.cells) == 1))
    ]
    return rows[indices[0] : indices[-1] + 1] if indices else []


def _iter_numbers(rows: list[TableRow], mark: str, indices: Collection[int] | None) -> Iterator[tuple[int, int, str]]:
    """Yield (line number, column index, cell) of the numbers with `mark`, in the columns at `indices` or in all.

    A number with both a point and a comma is unambiguous, and is omitted.
    """
    return (
        (line_number, index, cell)
        for line_number, cells, values in rows
        if mark in "".join(cells)
        for index, cell in enumerate(cells)
        if mark in cell
        and values[index] is not None
        and (indices is None or index in indices)
        and not ("," in cell and "." in cell)
    )


def _parse_row(line_number: int, cells: list[str]) -> TableRow:
    return TableRow(line_number, cells, [_parse_number(cell) for cell in cells])


def _split_cells(line: str, separator: str | None) -> list[str]:
    if _COMMENT_PATTERN.match(line):
        return []
    if separator:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
    else:
        cells = [cell.strip('"') for cell in line.split()]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _parse_number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        grouped = _GROUPED_NUMBER_PATTERN.fullmatch(cell)
        return float(cell.replace(grouped[1], "").replace(",", ".")) if grouped else None
