"""The result store: `<folder>/<sweep>/<document>.parquet`, written whole or not at all."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from judgelab.errors import JudgelabError
from judgelab.files import replacing

FORMAT = 1
CELL = 2**18
COMPUTED = "computed here"
STORED = "read from the result store"
_FORMAT_KEY = b"judgelab_format"
_SHAPE_KEY = b"judgelab_shape"


def _shape(arrow: pa.Table) -> bytes:
    """Parquet has checksums for the values, and none for their number or their columns' names."""
    return json.dumps([arrow.num_rows, *arrow.column_names]).encode()


def write_table(table: pd.DataFrame, path: Path) -> None:
    arrow = pa.Table.from_pandas(table, preserve_index=False)
    arrow = arrow.replace_schema_metadata({_FORMAT_KEY: str(FORMAT), _SHAPE_KEY: _shape(arrow)})
    try:
        with replacing(path) as draft:
            pq.write_table(arrow, draft, compression="zstd", write_page_checksum=True)
    except OSError as error:
        raise JudgelabError(
            f"Cannot store results in {path.parent} ({error}). Make room, or point JUDGELAB_CACHE "
            "elsewhere. What is stored is whole, and the same command resumes from there."
        ) from None


def read_table(path: Path) -> pd.DataFrame | None:
    """The table, or None if it is missing or damaged and has to be computed again."""
    if not path.is_file():
        return None
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            arrow = file.read(use_threads=False)  # most shards are too small to gain by them
        notes = arrow.schema.metadata or {}
        version = int(notes[_FORMAT_KEY])
        if version <= FORMAT and notes.get(_SHAPE_KEY, _shape(arrow)) != _shape(arrow):
            raise ValueError
    except (OSError, ValueError, KeyError, pa.ArrowException):
        warnings.warn(f"{path} is damaged, so its results are computed again.", stacklevel=2)
        return None
    if version > FORMAT:
        raise JudgelabError(
            f"{path} has format {version}, and this judgelab reads up to {FORMAT}. "
            "Upgrade judgelab, or set JUDGELAB_CACHE to another folder."
        )
    return arrow.to_pandas(use_threads=False)


_subfolder = ContextVar("subfolder", default="")


@contextmanager
def as_steps() -> Iterator[None]:
    """What is stored in this block is a step toward one table. It is kept apart, unshipped."""
    token = _subfolder.set("steps")
    try:
        yield
    finally:
        _subfolder.reset(token)


@dataclass(frozen=True)
class Store:
    folder: Path

    @classmethod
    def root(cls) -> "Store":
        return cls(Path(os.environ.get("JUDGELAB_CACHE") or "~/.cache/judgelab").expanduser())

    @classmethod
    def default(cls) -> "Store":
        return cls(cls.root().folder / _subfolder.get())

    def get(self, sweep: str, document: str) -> pd.DataFrame | None:
        """A shard. One that has no `key` column is a single task's, and named after its key."""
        table = read_table(self.folder / sweep / f"{document}.parquet")
        return table if table is None or "key" in table else table.assign(key=document)

    def remove(self, sweep: str) -> None:
        """Its shards go. The folder stays, as another run may be writing there."""
        for shard in (self.folder / sweep).glob("*.parquet"):
            shard.unlink(missing_ok=True)

    def tables(self, sweep: str) -> list[pd.DataFrame]:
        """Every readable shard of a sweep."""
        found = map(read_table, sorted((self.folder / sweep).glob("*.parquet")))
        return [table for table in found if table is not None]

    def put(self, sweep: str, document: str, table: pd.DataFrame) -> None:
        write_table(table, self.folder / sweep / f"{document}.parquet")

    def add(self, sweep: str, document: str, tables: dict[str, pd.DataFrame]) -> None:
        """Put tables in a shard under their `key`, and keep what else it holds by now."""
        keys = np.repeat(list(tables), [len(table) for table in tables.values()])
        parts = [pd.concat(tables.values(), ignore_index=True).assign(key=keys)]
        if (old := self.get(sweep, document)) is not None:
            parts.insert(0, old[~old.key.isin(tables)])
        self.put(sweep, document, pd.concat(parts))


def by_key(table: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
    return {} if table is None else dict(iter(table.groupby("key", sort=False)))


def in_cells(values: np.ndarray) -> list[bytes]:
    """A long array as a column. One Parquet cell holds under 2 GB, and is unpacked whole."""
    flat = values.ravel()
    return [flat[start : start + CELL].tobytes() for start in range(0, len(flat) or 1, CELL)]


def from_cells(cells: pd.Series, dtype: str) -> np.ndarray:
    return np.frombuffer(b"".join(cells), dtype)


def rounded(values: np.ndarray) -> np.ndarray:
    """To 12 binary digits, or 1 part in 4,000, which halves a large table's file."""
    fraction, power = np.frexp(values)
    return np.ldexp(np.round(fraction * 4096) / 4096, power).astype(np.float32)
