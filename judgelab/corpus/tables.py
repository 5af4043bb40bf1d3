"""The rows of a CSV, TSV, Excel, JSON, JSONL or Parquet file, as people save them."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from judgelab.errors import JudgelabError

MAX_BYTES = 200_000_000
"""Of a file, and of what an Excel or Parquet file unpacks to."""
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".parquet")
HEADER_WITHIN = 50
"""Lines at the top of a file among which its header must be."""

IsHeader = Callable[[list[str]], bool]
Line = tuple[str, list[Any] | str]
"""Where a row of a grid is, and its cells or else what is wrong with it."""


@dataclass(frozen=True)
class Row:
    """`number` counts the rows that are not empty. `place` is where an editor shows this one."""

    number: int
    place: str
    cells: dict[str, Any]
    """By the columns' `plain` names."""
    repeated: frozenset[str] = frozenset()
    """The names that two columns have."""
    problem: str = ""


def plain(name: object) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def read_rows(path: Path, is_header: IsHeader, no_header: str) -> list[Row]:
    """A row that cannot be read has a `problem`, and does not stop the others.

    `is_header` gets plain names. If no line passes, `no_header` says what was looked for.
    """
    suffix = path.suffix.lower()
    if not path.is_file():
        raise JudgelabError(f"There is no file {path}. Check the path.")
    if suffix not in SUFFIXES:
        raise JudgelabError(f"Cannot read {path.name}. Save it as {', '.join(SUFFIXES)}.")
    _check_size(path, path.stat().st_size)
    try:
        if suffix == ".parquet":
            return _from_objects(_parquet(path))
        if suffix == ".xlsx":
            return _from_grids(_sheets(path), is_header, no_header)
        text = path.read_text(encoding="utf-8-sig")
        if "json" in suffix:
            return _from_objects(_json(text) if suffix == ".json" else _json_lines(text))
        return _from_grids({"": _csv(text, is_header)}, is_header, no_header)
    except JudgelabError:
        raise
    except UnicodeDecodeError:
        raise JudgelabError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, OSError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise JudgelabError(f"Cannot read {path.name}: {error}. Mend it and try again.") from None


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise JudgelabError(f"{path.name} holds over {MAX_BYTES // 10**6} MB. Use a part of it.")


def _is_empty(cells: Iterable[Any]) -> bool:
    return all(cell is None or not str(cell).strip() for cell in cells)


def _row(number: int, place: str, names: Iterable[Any], cells: Iterable[Any]) -> Row:
    names = list(map(plain, names))
    repeated = frozenset(name for name, count in Counter(names).items() if count > 1)
    return Row(number, place, dict(zip(names, cells, strict=False)), repeated)


def _from_objects(objects: Iterable[tuple[str, Any]]) -> list[Row]:
    rows: list[Row] = []
    for place, value in objects:
        number = len(rows) + 1
        if isinstance(value, json.JSONDecodeError):
            rows.append(Row(number, place, {}, problem=f"is not JSON ({value.msg})"))
        elif not isinstance(value, dict):
            rows.append(Row(number, place, {}, problem="is not an object with named fields"))
        elif not _is_empty(value.values()):
            rows.append(_row(number, place, value, value.values()))
    return rows


def _json(text: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(rows := json.loads(text), list):
        raise ValueError("it must hold a list of objects, one for each row")
    return ((f"record {number}", row) for number, row in enumerate(rows, 1))


def _json_lines(text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            yield f"line {number}", json.loads(line.strip() or "{}")
        except json.JSONDecodeError as error:
            yield f"line {number}", error


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    with pq.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        _check_size(path, sum(group.total_byte_size for group in groups))
        rows = file.read().to_pylist()
    return ((f"record {number}", row) for number, row in enumerate(rows, 1))


def _from_grids(grids: dict[str, Iterable[Line]], is_header: IsHeader, no_header: str) -> list[Row]:
    found = {name: _under_header(iter(lines), is_header) for name, lines in grids.items()}
    tables = {name: rows for name, rows in found.items() if rows is not None}
    if len(tables) > 1:
        raise ValueError(f"the sheets {' and '.join(map(repr, tables))} have such rows; keep one")
    if not tables:
        raise ValueError(no_header)
    return tables.popitem()[1]


def _names(cells: list[Any] | str) -> list[str]:
    return [] if isinstance(cells, str) else [plain("" if c is None else c) for c in cells]


def _under_header(lines: Iterator[Line], is_header: IsHeader) -> list[Row] | None:
    header = next(filter(is_header, (_names(c) for _, c in islice(lines, HEADER_WITHIN))), None)
    if header is None:
        return None
    rows: list[Row] = []
    for place, cells in lines:
        number = len(rows) + 1
        if isinstance(cells, str):
            rows.append(Row(number, place, {}, problem=cells))
        elif not _is_empty(cells[len(header) :]):
            problem = "has more cells than the header (quote texts with commas)"
            rows.append(Row(number, place, {}, problem=problem))
        elif not _is_empty(cells) and _names(cells) != header:
            rows.append(_row(number, place, header, [*cells, *[None] * len(header)]))
    return rows


def _csv(text: str, is_header: IsHeader) -> Iterator[Line]:
    """From the header on, under the separator that makes it one of the most columns."""
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(text)
    for first in range(1, HEADER_WITHIN + 1):
        line = [lines.readline()]
        splits = {
            s: next(csv.reader(line, delimiter=s, skipinitialspace=True), []) for s in ",;\t|"
        }
        if fitting := [s for s in splits if is_header(_names(splits[s]))]:
            separator = max(fitting, key=lambda s: len(splits[s]))
            yield f"line {first}", splits[separator]
            yield from _csv_body(lines, separator, first)
            return


def _csv_body(lines: Iterable[str], separator: str, above: int) -> Iterator[Line]:
    body = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        start = above + body.line_num + 1
        try:
            yield f"line {start}", next(body)
        except StopIteration:
            return
        except csv.Error:
            end = above + body.line_num
            yield f"line {start}", "has a stray quote" + f", and runs to line {end}" * (end > start)


def _sheets(path: Path) -> dict[str, Iterable[Line]]:
    """A formula gives its saved value. One with none was written by a program, as text."""
    from openpyxl import load_workbook

    content = io.BytesIO(path.read_bytes())
    _check_size(path, sum(part.file_size for part in zipfile.ZipFile(content).infolist()))
    books = (load_workbook(content, read_only=True, data_only=flag) for flag in (True, False))
    return {
        saved.title: _sheet(saved, typed)
        for saved, typed in zip(*(book.worksheets for book in books), strict=True)
        if saved.sheet_state == "visible"
    }


def _sheet(saved: Any, typed: Any) -> Iterator[Line]:
    for sheet in (saved, typed):
        sheet.reset_dimensions()  # some programs write a wrong size
    for number, (cells, texts) in enumerate(zip(saved.rows, typed.values, strict=True), 1):
        yield f"row {number} of the sheet", list(map(_shown, cells, texts))


def _shown(cell: Any, typed: Any) -> Any:
    if cell.value is None:
        return None if cell.data_type == "str" else typed  # a formula whose value is ""
    if isinstance(cell.value, datetime):
        return str(cell.value).removesuffix(" 00:00:00")
    if isinstance(cell.value, int | float) and "%" in cell.number_format:
        return f"{100 * cell.value:g}%"
    return re.sub("_x000D_\n?", "\n", cell.value) if isinstance(cell.value, str) else cell.value
