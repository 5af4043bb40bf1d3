"""What every study has: a profile, two halves of its documents, and stored runs beside it."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import pandas as pd

from judgelab.corpus.pairs import Pairs, digest
from judgelab.judges.judge import Judge
from judgelab.store.shards import write_table
from judgelab.study.intervals import Condition
from judgelab.study.outputs import output_folder
from judgelab.study.profiles import Profile
from judgelab.study.prose import say
from judgelab.study.runs import Run, stored_run
from judgelab.study.verdicts import Verdict


def every_other(groups: Iterable[Pairs]) -> set[str]:
    """Half of each group's documents, by a hash of their ids."""
    return {name for pairs in groups for name in sorted(pairs.by_document(), key=digest)[::2]}


class BaseStudy:
    paper: str
    """The letters that its claims start with."""
    profile: Profile
    judge: Judge
    is_control = False
    _cautions: list[str]

    @cached_property
    def picking(self) -> set[str]:
        """The half of the documents on which layers, heads and edges are picked."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return say(repr(self))._repr_html_()

    @cached_property
    def stored(self) -> list[Run]:
        """The stored runs that the profile shows beside this one."""
        runs = (run.about(self.paper) for run in map(stored_run, self.profile.beside) if run)
        return [run for run in runs if run.judges]

    def _shown_beside(self) -> list[str]:
        return [
            f"Shown beside: {run.judges[0]}, stored by {run.provenance}." for run in self.stored
        ]

    def beside(self, name: str, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Save a table with the run. Gives it, then the stored tables of that name, by judge."""
        write_table(table, output_folder() / "tables" / f"{name}.parquet")
        stored = {f"{run.judges[0]} (stored)": run.table(name) for run in self.stored}
        shown = {judge: rows for judge, rows in stored.items() if rows is not None and len(rows)}
        return {self.judge.name: table} | shown

    def halves(self, table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The rows to pick on and the rows to test on. A document is in one half in every table."""
        picking = table.document_id.isin(self.picking)
        return table[picking], table[~picking]

    def _saved(
        self, claim: str, conditions: Mapping[str, Condition], obstacle: str, missing: str
    ) -> Verdict:
        notes = [note for run in self.stored for note in run.says(claim, self.is_control)]
        notes += [] if self.is_control else self._cautions
        verdict = Verdict(
            claim, self.judge.name, {} if missing else conditions, obstacle, missing, tuple(notes)
        )
        return verdict.save(self.is_control)
