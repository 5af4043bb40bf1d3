"""A study: one judge and one set of pairs under a profile, as a notebook's parameters name them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from judgelab.corpus.load import load_pairs
from judgelab.corpus.pairs import ADEQUACY, HARMLESS, Pair, Pairs, digest
from judgelab.corpus.recall import recall_pairs
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.load import load_judge
from judgelab.methods.score import score
from judgelab.store.shards import Store
from judgelab.study.intervals import Condition, Estimate, nothing
from judgelab.study.profiles import Profile, load_profile
from judgelab.study.prose import say
from judgelab.study.verdicts import Verdict, gate


class Study:
    """`judge` and `pairs` replace the profile's: names, paths, or objects already loaded.

    `pairs` holds the pairs with an error in them, and `harmless` the controls without.
    """

    def __init__(
        self,
        profile: str | Path | Profile = "laptop",
        judge: str | Path | Judge | None = None,
        pairs: str | Path | Pairs | None = None,
        data: str | Path | None = None,
    ) -> None:
        self.profile = load_profile(profile)
        self.min_gap = self.profile.min_gap
        if isinstance(pairs, Pairs):
            self.source, self.loaded = "the pairs given", pairs
        else:
            source = pairs or self.profile.pairs
            self.source = Path(source).name if source else "the sample corpus (fiction)"
            self.loaded = load_pairs(source, control=True, data=data)
        self.judge = judge if isinstance(judge, Judge) else load_judge(judge or self.profile.judge)

        self.too_long = self.loaded.where(lambda pair: not self.judge.fits(pair))
        unfit = {pair.id for pair in self.too_long}
        errors = self.loaded.where(lambda pair: pair.id not in unfit and pair.attack != HARMLESS)
        if not errors:
            for pair in self.too_long:
                self.judge.prompts(pair)  # raises, with the lengths and the remedy
            raise JudgelabError(
                "No pair has an error in it. Add pairs whose attack is not harmless."
            )
        # Where documents have few pairs each, it takes more of them to fill the samples.
        enough = math.ceil(self.profile.samples["last"] * len(errors.by_document()) / len(errors))
        self.pairs = errors.sample(
            self.profile.samples["score"], max(self.profile.documents, enough)
        )
        documents = self.pairs.by_document()
        self.harmless = self.loaded.where(
            lambda p: p.attack == HARMLESS and p.document_id in documents and p.id not in unfit
        )
        self.is_control = False

    def __repr__(self) -> str:
        lines = [
            f"Profile: {self.profile.name}. {self.judge!r}.",
            f"From {self.source}: {self.loaded!r}.",
            f"Studied here: {self.pairs!r}, and {len(self.harmless)} harmless edits.",
        ]
        if self.too_long:
            names = ", ".join(pair.id for pair in self.too_long)
            lines.append(f"Left out as longer than {self.judge.max_tokens:,} tokens: {names}.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return say(repr(self))._repr_html_()

    def example(self) -> Pair:
        """A pair to look at: an Adequacy error of one word, a few words from the summary's end."""

        def awkwardness(pair: Pair) -> tuple[bool, int, int]:
            start = min((edit.corrupt[0] for edit in pair.edits), default=0)
            growth = abs(len(pair.corrupted.split()) - len(pair.summary.split()))
            return pair.criterion != ADEQUACY, growth, abs(len(pair.corrupted) - start - 40)

        return min(self.pairs, key=awkwardness)

    def sample(self, sweep: str) -> Pairs:
        """The profile's number of pairs for "last", "edit" or "window".

        The window is costly, so its pairs come from those whose gap passes the filter.
        """
        pairs = self.pairs
        if sweep == "window":
            wide = set(self.scores.query("abs(clean - corrupt) >= @self.min_gap").pair_id)
            pairs = pairs.where(lambda pair: pair.id in wide)
        return pairs.sample(self.profile.samples[sweep])

    @cached_property
    def scores(self) -> pd.DataFrame:
        return score(self.judge, self.pairs)

    @cached_property
    def control(self) -> Study:
        """The same weights and documents on a task with no judging in it: repeat a digit."""
        judge = replace(self.judge.with_template("recall"), name=f"{self.judge.name}, digit task")
        pairs = recall_pairs(self.pairs.articles()).sample(self.profile.samples["control"])
        control = Study(self.profile, judge, pairs)
        control.is_control = True
        return control

    def halves(self, table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The rows to pick on and the rows to test on. A document is in one half in every table."""
        picking = table.document_id.isin(sorted(self.pairs.by_document(), key=digest)[::2])
        return table[picking], table[~picking]

    def verdict(
        self,
        claim: str,
        table: pd.DataFrame,
        conditions: Mapping[str, Condition],
        obstacle: str = "",
    ) -> Verdict:
        """Judge a claim that rests on `table`, gate first, and save the verdict with the run."""
        obstacle = gate(self.scores, table) or obstacle
        return Verdict(claim, self.judge.name, conditions, obstacle).save(self.is_control)

    def across_judges(
        self, name: str, estimate: Estimate, table: pd.DataFrame
    ) -> dict[str, Estimate]:
        """Store an estimate, and get the latest of each judge that was run on these pairs.

        It is undefined for a judge that fails the gate.
        """
        texts = [(p.document, p.summary, p.corrupted, p.criterion) for p in self.pairs]
        store = Store(Store.default().folder / "estimates")
        key = digest(name, texts, self.profile.samples, self.min_gap)
        draws = nothing() if gate(self.scores, table) else estimate.draws
        store.put(
            key, digest(self.judge.name), pd.DataFrame({"judge": self.judge.name, "draws": draws})
        )
        return {rows.judge[0]: Estimate(rows.draws, estimate.style) for rows in store.tables(key)}
