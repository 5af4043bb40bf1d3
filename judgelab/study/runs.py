"""A finished run's verdicts and tables: in its output folder, or stored with the package."""

import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from judgelab.files import unguarded, write_csv
from judgelab.paths import DATA
from judgelab.study.outputs import folder_name
from judgelab.sweep.store import read_table, write_table

FOLDER = DATA / "stored"
CONTROL_SUFFIX = ", digit task"
COLUMNS = ["claim", "judge", "verdict", "reason", "statistic", "ours [95%]", "needed", "condition"]


def _read(paths: list[Path]) -> pd.DataFrame:
    tables = [pd.read_csv(path, dtype=str, keep_default_na=False) for path in paths]
    table = (
        pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=COLUMNS, dtype=str)
    )
    return table.map(unguarded)


def _in_order(claim: str) -> str:
    """A key that puts BS2 before BS10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(3), claim)


def verdict_files(out: Path, judges: list[str]) -> list[Path]:
    """Those in `out`, and in the folder of each of `judges`."""
    folders = [out, *(out / folder_name(judge) for judge in judges)]
    files = (path for at in folders for path in at.glob("verdicts/*.csv"))
    return sorted(files, key=lambda path: _in_order(path.stem))


def read_verdicts(out: Path, judges: list[str]) -> pd.DataFrame:
    """One row per condition of each verdict of a run."""
    table = _read(verdict_files(out, judges))
    # A claim about two judges is "not run" under the first, and settled under the second.
    unrun = table.verdict == "not run"
    settled = (~unrun).groupby([table.claim, table.judge]).transform("any").astype(bool)
    return table[~(unrun & settled)].drop_duplicates()


@dataclass(frozen=True, eq=False)
class Run:
    """`provenance` says how its `verdicts` came about."""

    name: str
    provenance: str
    verdicts: pd.DataFrame

    @property
    def judges(self) -> list[str]:
        """Without the control task, and without the pair of judges that BS8 names."""
        names = self.verdicts.query("claim != 'BS8'").judge
        return list(dict.fromkeys(name.removesuffix(CONTROL_SUFFIX) for name in names))

    def about(self, paper: str) -> "Run":
        """With only the claims that start with those letters."""
        return replace(self, verdicts=self.verdicts[self.verdicts.claim.str.startswith(paper)])

    def says(self, claim: str, control: bool) -> list[str]:
        """A sentence for each judge's verdict on a claim, in the digit task or in judging."""
        rows = self.verdicts[self.verdicts.claim == claim].drop_duplicates("judge")
        return [
            f"Stored: {row.verdict} on {row.judge}{f' ({row.reason})' if row.reason else ''}."
            for row in rows[rows.judge.str.endswith(CONTROL_SUFFIX) == control].itertuples()
        ]

    def table(self, name: str) -> pd.DataFrame | None:
        """One of a stored run's tables."""
        table = read_table(FOLDER / self.name / f"{name}.parquet")
        if table is not None:
            table.attrs["judge"] = self.judges[0]
        return table


def stored_run(profile: str) -> Run | None:
    folder = FOLDER / profile
    if not (folder / "verdicts.csv").is_file():
        return None
    provenance = (folder / "provenance.txt").read_text(encoding="utf-8").strip()
    return Run(profile, provenance, _read([folder / "verdicts.csv"]))


def store_run(run: Run, tables: list[Path], partial: bool = False) -> None:
    """Put a run in place of the stored one of its name. Its tables keep seven digits.

    A `partial` run replaces only its own claims and tables, and adds to the provenance.
    """
    folder = FOLDER / run.name
    if partial and (old := stored_run(run.name)):
        verdicts = pd.concat(
            [old.verdicts[~old.verdicts.claim.isin(run.verdicts.claim)], run.verdicts]
        )
        verdicts = verdicts.sort_values(
            "claim", key=lambda names: names.map(_in_order), kind="stable"
        )
        run = Run(run.name, f"{old.provenance}, then {run.provenance}", verdicts)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    write_csv(run.verdicts, folder / "verdicts.csv")
    (folder / "provenance.txt").write_text(f"{run.provenance}\n", encoding="utf-8")
    for path in tables:
        table = pd.read_parquet(path)
        write_table(
            table.astype(dict.fromkeys(table.select_dtypes(float), "float32")), folder / path.name
        )
