"""The rows of a CSV, TSV, Excel, JSON, JSONL or Parquet file, as people save them.

Rows come one at a time, so a caller that stops early reads little of the file.
"""

import csv
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from judgelab.corpus.cells import as_turns
from judgelab.errors import JudgelabError

MAX_BYTES = 200_000_000
"""Of a file, and of what an Excel or Parquet file unpacks to."""
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".parquet")
HEADER_WITHIN = 50
"""Lines at the top of a file among which its header must be."""

HeaderRank = Callable[[list[str]], int]
"""How much like a header some plain names are: 0 for not at all."""
Line = tuple[str, list[Any] | str]
"""Where a row of a grid is, and its cells or else what is wrong with it."""


class NoHeader(Exception):
    """No line at the top of a file names its columns."""


@dataclass(frozen=True, slots=True)
class Row:
    """`number` counts the rows that are not empty. `place` is where an editor shows this one."""

    number: int
    place: str
    cells: dict[str, Any]
    """By the columns' `plain` names."""
    repeated: frozenset[str] = frozenset()
    """The names that two columns have."""
    problem: str = ""


class Name(str):
    """A column's name, whatever its letter case and spacing. `typed` is as the file has it."""

    typed: str


@lru_cache(maxsize=1024)
def plain(typed: str) -> Name:
    name = Name(re.sub(r"[\s_-]+", "_", typed.encode(errors="replace").decode().strip().lower()))
    name.typed = typed
    return name


def read_rows(path: Path, rank: HeaderRank) -> Generator[Row, None, None]:
    """A row that cannot be read has a `problem`, and does not stop the others."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise JudgelabError(f"There is no file {path}. Check the path.")
    if suffix not in SUFFIXES:
        raise JudgelabError(f"Cannot read {path.name}. Save it as {', '.join(SUFFIXES)}.")
    _check_size(path, path.stat().st_size)
    try:
        if suffix == ".parquet":
            yield from _from_objects(_numbered(_parquet(path)))
        elif suffix == ".xlsx":
            with path.open("rb") as binary:
                yield from _from_grid(_excel(path, binary, rank))
        else:
            with path.open(encoding="utf-8-sig") as file:
                if "json" in suffix:
                    yield from _from_objects(_json(file, suffix, rank))
                else:
                    yield from _from_grid(_csv(file, rank))
    except JudgelabError:
        raise
    except UnicodeDecodeError:
        raise JudgelabError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, OSError, LookupError, SyntaxError, zipfile.BadZipFile) as error:
        raise JudgelabError(f"Cannot read {path.name}: {error}. Fix it and try again.") from None


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise JudgelabError(f"{path.name} holds over {MAX_BYTES // 10**6} MB. Use a part of it.")


def _is_empty(cells: Iterable[Any]) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def _row(number: int, place: str, names: list[str], cells: Iterable[Any]) -> Row:
    named = dict(zip(names, cells, strict=False))
    if len(named) == len(names):
        return Row(number, place, named)
    return Row(number, place, named, frozenset(n for n, c in Counter(names).items() if c > 1))


def _from_objects(objects: Iterable[tuple[str, Any]]) -> Iterator[Row]:
    filled = (o for o in objects if not (isinstance(o[1], dict) and _is_empty(o[1].values())))
    for number, (place, value) in enumerate(filled, 1):
        if isinstance(value, json.JSONDecodeError):
            yield Row(number, place, {}, problem=f"is not JSON ({value.msg})")
        elif isinstance(value, dict):
            yield _row(number, place, list(map(plain, value)), value.values())
        else:
            yield Row(number, place, {}, problem="is not an object with named fields")


def _numbered(records: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _json(file: IO[str], suffix: str, rank: HeaderRank) -> Iterator[tuple[str, Any]]:
    """One JSON value, or one on each line, whichever the file holds."""
    first = [value for _, value in islice(_json_lines(file), 2)]
    file.seek(0)
    if len(first) == 2 and isinstance(first[0], dict):
        return _json_lines(file)
    try:
        return _numbered(_records(json.load(file), rank))
    except json.JSONDecodeError:
        if suffix == ".json":
            raise
    file.seek(0)
    return _json_lines(file)


def _json_lines(file: IO[str]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file, 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            yield f"line {number}", error


def _records(content: Any, rank: HeaderRank) -> Iterable[Any]:
    """From a list, an object of columns, one row's object, or an object around one list."""
    if isinstance(content, list):
        return content
    if isinstance(content, dict) and rank(list(map(plain, content))):
        columns = [list(c.values()) if isinstance(c, dict) else c for c in content.values()]
        if len(columns) > 1 and all(isinstance(c, list) and not as_turns(c) for c in columns):
            if len(set(map(len, columns))) > 1:
                raise ValueError("its columns differ in length")
            return (dict(zip(content, cells, strict=True)) for cells in zip(*columns, strict=True))
        return [content]
    inner = content.values() if isinstance(content, dict) else ()
    lists = [v for v in inner if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) != 1:
        raise ValueError("it must hold a list of objects, one for each row")
    return lists[0]


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    """Parquet stores a repeated value once, so its header does not tell the size unpacked."""
    about = pq.read_metadata(path)
    groups = [about.row_group(n) for n in range(about.num_row_groups)]
    values = sum(group.column(n).num_values for group in groups for n in range(about.num_columns))
    _check_size(path, max(8 * values, sum(group.total_byte_size for group in groups)))
    # No value is larger than its group. A list may hold any number, so lists stay packed.
    rows = min(256, MAX_BYTES // max([1, *(group.total_byte_size for group in groups)]))
    lists = [column.path for column in about.schema if column.max_repetition_level]
    size = 0
    with pq.ParquetFile(path, read_dictionary=lists) as file:
        for batch in file.iter_batches(rows):
            _check_size(path, size := size + sum(map(_unpacked_bytes, batch.columns)))
            yield from batch.to_pylist()


def _unpacked_bytes(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_unpacked_bytes, array.flatten()))
    return _unpacked_bytes(array.values) if pa.types.is_nested(array.type) else array.nbytes


def _names(cells: list[Any] | str) -> list[str]:
    """A column with no name goes by its place."""
    named = [] if isinstance(cells, str) else [plain(cell[:200]) for cell in cells]
    return [name or f"column_{place}" for place, name in enumerate(named, 1)]


def _from_grid(lines: Iterator[Line]) -> Iterator[Row]:
    """The first line is the header. Where files were joined, it stands again further down."""
    header = _names(next(lines)[1])
    number = 0
    for place, cells in lines:
        if isinstance(cells, str):
            yield Row(number := number + 1, place, {}, problem=cells)
        elif not _is_empty(cells[len(header) :]):
            problem = "has more cells than the header (quote texts with commas)"
            yield Row(number := number + 1, place, {}, problem=problem)
        elif not _is_empty(cells) and _names(cells) != header:
            yield _row(number := number + 1, place, header, chain(cells, [""] * len(header)))


def _excel(path: Path, file: IO[bytes], rank: HeaderRank) -> Iterator[Line]:
    """From the header on, of the one sheet that has the best."""
    from judgelab.corpus.excel import read_sheets

    _check_size(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
    sheets = read_sheets(file)
    tops = {title: list(islice(rows, HEADER_WITHIN)) for title, rows in sheets.items()}
    ranks = {title: [rank(_names(row)) for row in rows] for title, rows in tops.items()}
    if not (best := max(chain([0], *ranks.values()))):
        raise NoHeader
    title, *others = titles = [title for title in sheets if best in ranks[title]]
    if others:
        raise ValueError(f"the sheets {' and '.join(map(repr, titles))} have such rows; keep one")
    start = ranks[title].index(best)
    size = 0
    for number, cells in enumerate(chain(tops[title][start:], sheets[title]), start + 1):
        _check_size(path, size := size + sum(map(len, cells)))  # a repeated text is stored once
        yield f"row {number} of the sheet", cells


def _csv(file: IO[str], rank: HeaderRank) -> Iterator[Line]:
    """From the best header on, under the separator that makes it one of the most columns."""
    csv.field_size_limit(MAX_BYTES)
    top = list(islice(file, HEADER_WITHIN))
    options = [
        (rank(_names(cells)), -start, len(cells), -",;\t|".index(separator), separator, cells)
        for start, line in enumerate(top, 1)
        for separator in ",;\t|"
        for cells in csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
    ]
    best, start, width, _, separator, header = max(options, default=(0, 0, 0, 0, "", []))
    if not best:
        raise NoHeader
    yield f"line {-start}", header
    sample = top[-start:] + list(islice(file, 1000 if separator == "\t" else 0))
    lines = chain(sample, file)
    if separator == "\t" and _is_unquoted(sample, width):
        for number, line in enumerate(lines, 1 - start):
            yield f"line {number}", line.rstrip("\n").split("\t")
    else:
        yield from _quoted(lines, separator, width, -start)


def _is_unquoted(lines: list[str], width: int) -> bool:
    """Whether each line is a whole row of a TSV, and quotes stand where no writer puts them."""
    if any(line.strip() and line.count("\t") != width - 1 for line in lines):
        return False
    cells = [cell.strip() for line in lines for cell in line.split("\t") if '"' in cell]
    return not all(re.fullmatch(r'"(?:[^"]|"")*+"', cell) for cell in cells)


def _quoted(lines: Iterable[str], separator: str, width: int, above: int) -> Iterator[Line]:
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    body = csv.reader(recorded(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        start = above + body.line_num + 1
        taken.clear()
        try:
            cells = next(body)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        # Tabs and bars are rare in prose, so lines that each have a row's number of them are rows.
        merged = separator in "\t|" and all(line.count(separator) == width - 1 for line in taken)
        if len(taken) > 1 and (cells is None or merged):
            yield f"line {start}", f"has a stray quote, and runs to line {start + len(taken) - 1}"
        else:
            yield f"line {start}", "has a stray quote" if cells is None else cells
