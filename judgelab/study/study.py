"""What every study has: a profile, two halves of its documents, and a place for its estimates."""

import gc
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import permutations
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd
import torch

from judgelab.corpus.pairs import Pairs
from judgelab.engine.families import can_replay
from judgelab.errors import JudgelabError, NotMeasurable
from judgelab.judges.judge import Judge
from judgelab.judges.load import PRESETS
from judgelab.methods.bootstrap import Estimate
from judgelab.methods.effects import every_other
from judgelab.methods.rounding import compared, is_coarse, rounding_noise
from judgelab.study.estimates import NOT_MEASURABLE, NOT_RUN, NUMBERS, Estimates, Row, as_table
from judgelab.study.outputs import Command, begin, output_file, output_folder
from judgelab.study.profiles import Profile, load_profile
from judgelab.study.prose import say
from judgelab.study.runs import STORED, save_estimates, source_name, stored_estimates
from judgelab.sweep.store import read_table, write_table

MIN_DOCUMENTS = 20


class BaseStudy:
    paper: str
    """The letters that its claims start with."""
    profile: Profile
    judge: Judge
    _borrowed = False

    def _begin(
        self, profile: str | Path | Profile, dtype: str | None, device: str | None, **others: object
    ) -> None:
        """Load the profile, and send all results to the folder of these parameters."""
        self.profile = load_profile(profile, dtype, device)
        self._parameters = {"profile": profile, **others, "dtype": dtype}
        self.command = Command.of(**self._parameters)
        begin(self.command)

    def _load(self, judge: str | Path | Judge | None) -> Judge:
        if isinstance(judge, Judge):
            self._borrowed = True
            return judge
        return self.profile.load_judge(judge or self.profile.casts[self.paper][0])

    def _load_base(self, base: str | Path | None) -> Judge:
        """The model that the judge was tuned from: `base`, or the profile's or the preset's."""
        name = self.judge.name
        if known := base or self.profile.bases.get(name, PRESETS.get(name, {}).get("base")):
            return self.profile.load_judge(known)
        if (self.judge.recipe or {}).get("adapter"):
            return self.judge.base()
        raise JudgelabError(f"{name} has no known base model; name one under [bases] in a profile")

    def unload(self) -> None:
        """Free the weights to make room for another model, unless the caller passed them in."""
        if not self._borrowed:
            self.judge.model.to_empty(device="meta")
            gc.collect()
            torch.cuda.empty_cache()

    def output_for(self, **more: object) -> Path:
        """Count `more` among the parameters whose results are kept apart, and give their folder."""
        self.command = Command.of(**self._parameters, **more)
        begin(self.command)
        return self.folder

    @property
    def folder(self) -> Path:
        """Where its estimates and tables go."""
        return output_folder(self.command)

    @cached_property
    def picking(self) -> set[str]:
        """The selection split: the documents on which layers, heads and edges are picked."""
        return every_other(self._main_pairs().by_document())

    def halves(self, items: Any) -> tuple[Any, Any]:
        """A table's rows, or pairs, to pick on and to test on. A document is always in one half."""
        if isinstance(items, Pairs):
            pick = items.where(lambda pair: pair.document_id in self.picking)
            return pick, items.where(lambda pair: pair.document_id not in self.picking)
        is_picking = items.document_id.isin(self.picking)
        return items[is_picking], items[~is_picking]

    def splits(self, items: Any) -> Iterator[tuple[Any, ...]]:
        """The `halves` in both orders, so that each is tested on what the other picks."""
        return permutations(self.halves(items))

    def _repr_html_(self) -> str:
        return say(repr(self))._repr_html_()

    def _main_pairs(self) -> Pairs:
        raise NotImplementedError

    @cached_property
    def _rounding(self) -> list[str]:
        """For a judge of 16 bits or fewer, a sentence on its noise, measured on a few pairs."""
        judge = self.judge
        if not (is_coarse(judge) and can_replay(judge.model)) or judge.has_user_hooks():
            return []
        noise = rounding_noise(judge, self._main_pairs().sample(8, 2))
        kind, against = compared(judge)
        return [
            f"In {kind}, rounding moved a pair's gap by up to {noise.gap.max():.2g} points and a "
            f"patch by up to {noise.patch.max():.2g}, on {len(noise)} pairs against {against}. "
            "Read nothing into smaller differences."
        ]

    def _described(self, *lines: str, departures: Any = ()) -> str:
        first = f"Profile: {self.profile.name}. {self.judge!r}."
        last = [f"Departs from the paper: {text}." for text in departures]
        return "\n".join([first, *lines, *self._rounding, *last])

    def _in_order(self, own: str) -> list[str]:
        """This run among the stored ones that the profile shows. A confirmation leads."""
        leading = [name for name in self.profile.beside if name.startswith("confirmation")]
        return [*leading, own, *(name for name in self.profile.beside if name not in leading)]

    def beside(self, name: str, table: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Save a figure's table with the run. Gives it with the stored ones of that name."""
        with output_file(f"tables/{name}.parquet", self.folder) as draft:
            write_table(table.assign(judge=self.judge.label), draft)
        panels = {}
        for run in self._in_order(""):
            if not run:
                panels[self.judge.label] = table
            elif (stored := read_table(STORED / run / f"{name}.parquet")) is not None:
                panels[source_name(stored.judge[0], run)] = stored.drop(columns="judge")
        return panels

    def stored(self, name: str) -> pd.DataFrame:
        """A table of data/stored that no profile computes. data/provenance.csv has its origin."""
        return pd.read_parquet(STORED / f"{name}.parquet")

    def skill(self, table: pd.DataFrame) -> Estimate:
        """How often the judge puts a good text above a bad one, where chance is a half."""
        raise NotImplementedError

    def _obstacle(self, table: pd.DataFrame) -> str:
        if (documents := table.document_id.nunique()) < MIN_DOCUMENTS:
            return f"it rests on {documents} documents, and needs {MIN_DOCUMENTS}"
        if not (skill := self.skill(table)).low > 0.5:
            return f"the judge tells good from bad in {skill} of cases, not clearly above chance"
        return ""

    def report(
        self, claim: str, *rows: Row, on: pd.DataFrame, against: str = "", unless: str = ""
    ) -> Estimates:
        """Save a claim's rows to the run's `estimates.csv`, and show them with the stored runs'.

        `on` is the table that they come from, and `against` names their control. They are not
        measurable if it has too few documents, if the judge is at chance, or `unless` is a cause.
        """
        named = (replace(row, against=row.against or against) for row in rows)
        table = as_table([row.record() for row in named])
        if cause := unless or self._obstacle(on):
            table[NUMBERS] = float("nan")
            table["outcome"] = f"{NOT_MEASURABLE}: {cause}"
        elif "planted" in PRESETS.get(self.judge.origin, {}):
            table["outcome"] = "instrument check"
        return self._saved(table.assign(claim=claim))

    def not_run(self, cause: str, *claims: str) -> Estimates:
        """Report claims that need a model which is not loaded."""
        return self._saved(as_table({"claim": c, "outcome": f"{NOT_RUN}: {cause}"} for c in claims))

    def stop(self, cause: str, *claims: str, outcome: str = NOT_MEASURABLE) -> NoReturn:
        """Report why those claims have no estimate, and end the notebook."""
        self._saved(as_table({"claim": c, "outcome": f"{outcome}: {cause}"} for c in claims))
        raise NotMeasurable(f"The notebook ends here: {cause}.")

    def _saved(self, table: pd.DataFrame) -> Estimates:
        is_as_planned = not any(self._parameters.get(name) for name in ("judge", "pairs", "base"))
        run = "confirmation" if self.profile.confirmation and is_as_planned else "exploratory"
        table = table.assign(judge=self.judge.label, run=run)
        save_estimates(table, self.folder)
        own = table.assign(source=self.judge.label)
        shown = pd.concat(stored_estimates([name]) if name else own for name in self._in_order(""))
        return Estimates(shown[shown.claim.isin(table.claim)].reset_index(drop=True))


class KnownStudy(BaseStudy):
    """For the notebook of known answers: the profile's `judge` for it, and `size` pairs a task."""

    def __init__(
        self,
        profile: str | Path | Profile = "laptop",
        data: str | Path | None = None,
        *,
        dtype: str | None = None,
        device: str | None = None,
    ) -> None:
        self._begin(profile, dtype, device, data=data)
        self.judge = self._load(self.profile.known.judge)
        self.size = self.profile.known.pairs

    def __repr__(self) -> str:
        return f"Profile: {self.profile.name}. {self.judge!r}."
