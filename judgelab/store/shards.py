"""The result store: `<folder>/<sweep>/<document>.parquet`, written whole or not at all."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from judgelab.errors import JudgelabError
from judgelab.files import replacing

FORMAT = 1
_FORMAT_KEY = b"judgelab_format"


def write_table(table: pd.DataFrame, path: Path) -> None:
    arrow = pa.Table.from_pandas(table, preserve_index=False)
    arrow = arrow.replace_schema_metadata({_FORMAT_KEY: str(FORMAT)})
    try:
        with replacing(path) as draft:
            pq.write_table(arrow, draft, compression="zstd")
    except OSError as error:
        raise JudgelabError(
            f"Cannot store results in {path.parent} ({error}). Point JUDGELAB_CACHE elsewhere."
        ) from None


def read_table(path: Path) -> pd.DataFrame | None:
    """The table, or None if it is missing or damaged and has to be computed again."""
    if not path.is_file():
        return None
    try:
        arrow = pq.read_table(path)
        version = int((arrow.schema.metadata or {})[_FORMAT_KEY])
    except (OSError, ValueError, KeyError):
        warnings.warn(f"{path} is damaged, so its results are computed again.", stacklevel=2)
        return None
    if version > FORMAT:
        raise JudgelabError(
            f"{path} has format {version}, and this judgelab reads up to {FORMAT}. "
            "Upgrade judgelab, or set JUDGELAB_CACHE to another folder."
        )
    return arrow.to_pandas()


@dataclass(frozen=True)
class Store:
    folder: Path

    @classmethod
    def default(cls) -> "Store":
        return cls(Path(os.environ.get("JUDGELAB_CACHE") or "~/.cache/judgelab").expanduser())

    def get(self, sweep: str, document: str) -> pd.DataFrame | None:
        return read_table(self.folder / sweep / f"{document}.parquet")

    def tables(self, sweep: str) -> list[pd.DataFrame]:
        """Every readable shard of a sweep."""
        found = map(read_table, sorted((self.folder / sweep).glob("*.parquet")))
        return [table for table in found if table is not None]

    def put(self, sweep: str, document: str, table: pd.DataFrame) -> None:
        write_table(table, self.folder / sweep / f"{document}.parquet")
