"""Where a notebook's figures and verdicts go."""

import os
from pathlib import Path

import pandas as pd


def output_folder() -> Path:
    """`JUDGELAB_OUT`, which the notebook runner sets, or runs/lab under the working folder."""
    return Path(os.environ.get("JUDGELAB_OUT") or "runs/lab")


def write_csv(table: pd.DataFrame, path: Path, encoding: str = "utf-8") -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    path.parent.mkdir(parents=True, exist_ok=True)
    table.map(inert).to_csv(path, index=False, encoding=encoding)
