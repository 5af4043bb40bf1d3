"""A study: one judge and one set of pairs under a profile, as a notebook's parameters name them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import product
from operator import ne
from pathlib import Path
from random import Random

import pandas as pd

from judgelab.corpus.pairs import ADEQUACY, HARMLESS, Article, Pair, Pairs
from judgelab.corpus.sets import NEWS, sets_for
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.load import adapters_of, find_judge
from judgelab.methods.bootstrap import Estimate, accuracy
from judgelab.methods.score import score
from judgelab.study.estimates import NOT_RUN
from judgelab.study.profiles import METHODS, Profile
from judgelab.study.study import BaseStudy


class Study(BaseStudy):
    """`judge` and `pairs` replace the profile's: names, paths, or objects already loaded.

    `pairs` holds the pairs with an error in them, and `harmless` the controls without.
    """

    paper = "BS"

    def __init__(
        self,
        profile: str | Path | Profile = "laptop",
        judge: str | Path | Judge | None = None,
        pairs: str | Path | Pairs | None = None,
        data: str | Path | None = None,
        base: str | Path | None = None,
        *,
        dtype: str | None = None,
        device: str | None = None,
    ) -> None:
        self._begin(profile, dtype, device, judge=judge, pairs=pairs, data=data, base=base)
        self._prepare(judge, pairs, data)

    def _beside_it(self, judge: str | Path | Judge, pairs: Pairs) -> Study:
        """Another judge or other pairs, in the same run."""
        other = Study.__new__(Study)
        other.profile = self.profile
        other.command = self.command
        other._parameters = self._parameters
        other._prepare(judge, pairs, None)
        return other

    def _prepare(
        self,
        judge: str | Path | Judge | None,
        pairs: str | Path | Pairs | None,
        data: str | Path | None,
    ) -> None:
        source = None if isinstance(pairs, Pairs) else pairs or self.profile.pairs
        if isinstance(pairs, Pairs):
            self.source = "the pairs given"
            self.loaded = pairs
        else:
            self.source = Path(source).name if source else "the sample corpus (fiction)"
            self.loaded = self.profile.load_pairs(pairs, data)
        self.judge = self._load(judge)
        self.judge = self.judge_for("trace")

        self._departures = self.profile.departs([self.judge.name], source)
        is_news = source in sets_for(NEWS) and not self.profile.held_out
        self._was_trained = is_news and self.judge.origin in ("pocket", "pocket-large")

        readers = {j.template.key: j for j in map(self.judge_for, METHODS)}.values()
        self.too_long = self.loaded.where(lambda pair: not all(j.fits(pair) for j in readers))
        unfit = {pair.id for pair in self.too_long}
        errors = self.loaded.where(lambda pair: pair.id not in unfit and pair.attack != HARMLESS)
        if not errors:
            for pair, reader in product(self.too_long, readers):
                reader.prompts(pair)  # raises, with the lengths and the remedy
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

    def __repr__(self) -> str:
        lines = [
            f"From {self.source}: {self.loaded!r}.",
            f"Studied here: {self.pairs!r}, and {len(self.harmless)} harmless edits.",
        ]
        if self.profile.screen:
            lines.append(f"Sweeps draw from pairs whose gap is {self.profile.min_gap:g} or more.")
        if self.too_long:
            names = ", ".join(pair.id for pair in self.too_long)
            lines.append(f"Left out as longer than {self.judge.max_tokens:,} tokens: {names}.")
        if self._was_trained:
            lines.append(f"{self.judge.origin} was trained on these articles.")
        return self._described(*lines, departures=self._departures)

    def skill(self, table: pd.DataFrame) -> Estimate:
        return accuracy(table.drop_duplicates("pair_id"))

    def _main_pairs(self) -> Pairs:
        return self.pairs

    def judge_for(self, method: str) -> Judge:
        """The judge under the profile's template for "trace", "lens" or "knockout"."""
        template = self.profile.templates.get(self.judge.origin, {}).get(method)
        return self.judge.with_template(template) if template else self.judge

    def tuned_then_base(self, *claims: str) -> Iterator[Study]:
        """The study of each in turn, under one prompt with no chat format. Each is unloaded after.

        With no base, those claims are not run.
        """
        tuned = copy(self)
        if self.judge.template.chat:
            tuned.judge = self.judge.with_template("plain")
            vars(tuned).pop("control", None)
        yield tuned
        tuned.unload()
        base = tuned.of_base(*claims)
        yield base
        base.unload()

    def of_base(self, *claims: str) -> Study:
        """The base model on the same pairs and prompt. With none, those claims are not run."""
        base = self._parameters["base"]
        try:
            judge = self._load_base(base)  # type: ignore[arg-type]
        except JudgelabError as error:
            if base or not claims:
                raise
            self.stop(str(error).rstrip("."), *claims, outcome=NOT_RUN)
        study = self._beside_it(judge.with_template(self.judge.template), self.pairs)
        study._borrowed = False
        return study

    @property
    def has_adapter(self) -> bool:
        recipe = self.judge.recipe
        return bool(recipe and adapters_of(find_judge(recipe["name"]), recipe["adapter"]))

    def example(self) -> Pair:
        """A pair to look at: an Adequacy error of one word, a few words from the summary's end.

        Of eight such pairs, it is the one whose clean summary the judge rates highest.
        """

        def awkwardness(pair: Pair) -> tuple[bool, int, int]:
            start = min((edit.corrupt[0] for edit in pair.edits), default=0)
            growth = abs(len(pair.corrupted.split()) - len(pair.summary.split()))
            return pair.criterion != ADEQUACY, growth, abs(len(pair.corrupted) - start - 40)

        fitting = sorted(self.pairs, key=awkwardness)[:8]
        return fitting[score(self.judge, fitting, progress=False).clean.argmax()]

    def sample(self, sweep: str, documents: int | None = None) -> Pairs:
        """The profile's number of pairs for a sweep such as "last". "window" takes one-token edits.

        No rating plays a part in the choice, unless the profile sets `screen`.
        """
        pairs = self.pairs.where(lambda pair: sweep != "window" or self._is_one_token(pair))
        if self.profile.screen and sweep != "score":
            scores = score(self.judge, pairs)
            passing = set(
                scores.pair_id[abs(scores.clean - scores.corrupt) >= self.profile.min_gap]
            )
            pairs = pairs.where(lambda pair: pair.id in passing)
        return pairs.sample(self.profile.size(sweep), documents)

    def _is_one_token(self, pair: Pair) -> bool:
        clean, corrupt = self.judge.encode(pair)
        return len(clean) == len(corrupt) and sum(map(ne, clean, corrupt)) == 1

    @cached_property
    def control(self) -> Study:
        """The digit task: the same weights repeat a digit that the text states, with no judging."""
        judge = replace(self.judge.with_template("recall"), name=f"{self.judge.name}, digit task")
        pairs = digit_pairs(self.pairs.articles()).sample(self.profile.samples["control"])
        return self._beside_it(judge, pairs)


def digit_pairs(articles: Iterable[Article], each: int = 2) -> Pairs:
    """Summaries with "(file 4)" among their words, in pairs that differ in that digit alone.

    The "recall" template asks for the digit. The clean side has the higher one, so a model that
    copies it orders the pair correctly.
    """
    pairs = []
    for article in articles:
        words = article.summary.split()
        for number in range(each):
            rng = Random(f"{number}/{article.summary}")
            place = rng.randint(1, len(words))
            clean, corrupt = (
                " ".join([*words[:place], f"(file {digit})", *words[place:]])
                for digit in sorted(rng.sample(range(1, 6), 2), reverse=True)
            )
            name = f"{article.id}/recall{number}"
            pairs.append(
                Pair(name, article.id, article.document, clean, corrupt, "recall", "Recall")
            )
    return Pairs(pairs)
