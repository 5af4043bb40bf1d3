"""A study: one judge and one set of pairs under a profile, as a notebook's parameters name them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import chain, product
from operator import ne
from pathlib import Path
from random import Random

import pandas as pd

from judgelab.corpus.pairs import ADEQUACY, HARMLESS, Article, Pair, Pairs, digest
from judgelab.corpus.sets import NEWS, sets_for
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.load import PRESETS
from judgelab.methods.lens import lens
from judgelab.methods.score import score
from judgelab.study.bootstrap import Estimate, nothing
from judgelab.study.profiles import METHODS, Profile
from judgelab.study.study import BaseStudy, every_other
from judgelab.study.verdicts import gate
from judgelab.sweep.store import Store

QUALITY_WORDS = "good bad poor excellent wrong accurate perfect terrible flawed fine"
NEUTRAL_WORDS = (
    "new long early large small local young open green wide round northern yellow annual wooden "
    "indoor tall public human white black blue red daily rural urban eastern western southern "
    "coastal weekly purple vertical circular liquid distant frozen plastic digital oval seasonal "
    "sandy rainy woolen metallic nocturnal triangular rectangular suburban leafy nearby"
)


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
        other.profile, other.command = self.profile, self.command
        other._prepare(judge, pairs, None)
        return other

    def _prepare(
        self,
        judge: str | Path | Judge | None,
        pairs: str | Path | Pairs | None,
        data: str | Path | None,
    ) -> None:
        self.min_gap = self.profile.min_gap
        source = None if isinstance(pairs, Pairs) else pairs or self.profile.pairs
        if isinstance(pairs, Pairs):
            self.source, self.loaded = "the pairs given", pairs
        else:
            self.source = Path(source).name if source else "the sample corpus (fiction)"
            self.loaded = self.profile.load_pairs(source, data)
        self.judge = self._load(judge)
        self.judge = self.judge_for("trace")

        departures = "; ".join(self.profile.departs([self.judge.name], source))
        self._cautions = [f"Departs from the paper: {departures}."] if departures else []
        if self.judge.origin == "pocket" and source in sets_for(NEWS) and not self.profile.held_out:
            self._cautions.append("pocket was trained on these articles.")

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
        self._unstudied = errors.where(lambda pair: pair.document_id not in documents)
        self.harmless = self.loaded.where(
            lambda p: p.attack == HARMLESS and p.document_id in documents and p.id not in unfit
        )

    def __repr__(self) -> str:
        lines = [
            f"Profile: {self.profile.name}. {self.judge!r}.",
            f"From {self.source}: {self.loaded!r}.",
            f"Studied here: {self.pairs!r}, and {len(self.harmless)} harmless edits.",
        ]
        if self.profile.screen:
            lines.append(
                f"Each sweep draws from the pairs whose ratings differ by {self.min_gap:g} or "
                "more. 01_error_sensitivity counts them."
            )
        if self.too_long:
            names = ", ".join(pair.id for pair in self.too_long)
            lines.append(f"Left out as longer than {self.judge.max_tokens:,} tokens: {names}.")
        return "\n".join(lines + self._rounding + self._shown_beside())

    def _main_pairs(self) -> Pairs:
        return self.pairs

    def judge_for(self, method: str) -> Judge:
        """The judge under the profile's template for "trace", "lens" or "knockout"."""
        template = self.profile.templates.get(self.judge.origin, {}).get(method)
        return self.judge.with_template(template) if template else self.judge

    def with_shared_prompt(self) -> Study:
        """Under a prompt that a base model can read too, which has no chat format."""
        if not self.judge.template.chat:
            return self
        study = copy(self)
        study.judge = self.judge.with_template("plain")
        for name in ("scores", "control"):
            vars(study).pop(name, None)
        return study

    def of_base(self, base: str | Path | None, pairs: Pairs) -> tuple[Study | None, str]:
        """A study of the base model under this judge's prompt, or None and the reason why not."""
        judge, missing = self._load_base(base)
        if judge is None:
            return None, missing
        study = self._beside_it(judge.with_template(self.judge.template), pairs)
        study._borrowed = False
        return study, ""

    @property
    def has_adapter(self) -> bool:
        return "adapter" in PRESETS.get(self.judge.name, {})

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

    def sample(self, sweep: str) -> Pairs:
        """The profile's number of pairs for a sweep, such as "last".

        "window" takes edits of one token. It, "gradient" and "everywhere" are costly, so their
        pairs come from those whose gap passes the filter, as all do under a profile with `screen`.
        If too few pass for such a profile, the `spare` pairs are screened too. "dial" reads its
        documents once for each setting, so it takes half as many.
        """
        size = self.profile.size(sweep)
        screened = self.profile.screen and sweep != "score"
        pairs = self.pairs.where(lambda pair: sweep != "window" or self._is_one_token(pair))
        if screened or sweep in ("window", "gradient", "everywhere"):
            pairs = self._passing(pairs, self.scores)
        if screened and len(pairs) < size:
            spare = self.spare.where(lambda pair: sweep != "window" or self._is_one_token(pair))
            pairs += self._passing(spare, score(self.judge, spare))
        halved = math.ceil(size / 2) if sweep == "dial" else None
        return pairs.sample(size, halved)

    def _is_one_token(self, pair: Pair) -> bool:
        clean, corrupt = self.judge.encode(pair)
        return len(clean) == len(corrupt) and sum(map(ne, clean, corrupt)) == 1

    @cached_property
    def spare(self) -> Pairs:
        """As many pairs again from other documents, if there are any and the profile screens."""
        size = self.profile.samples["score"] if self.profile.screen else 0
        return self._unstudied.sample(size, self.profile.documents)

    def _passing(self, pairs: Pairs, scores: pd.DataFrame) -> Pairs:
        wide = set(scores.pair_id[(scores.clean - scores.corrupt).abs() >= self.min_gap])
        return pairs.where(lambda pair: pair.id in wide)

    @cached_property
    def words(self) -> dict[str, list[str]]:
        """The quality words that are one token for this judge, and a neutral word for each.

        A tokenizer numbers its tokens roughly by falling frequency, so each takes the nearest id.
        """
        quality, pool = (
            {
                word: self.judge.prompter.word_id(word) or 1
                for word in self.judge.single_tokens(words)
            }
            for words in (QUALITY_WORDS.split(), NEUTRAL_WORDS.split())
        )
        neutral = []
        for number in list(quality.values())[: len(pool)]:
            distances = {word: abs(math.log(other / number)) for word, other in pool.items()}
            neutral.append(min(distances, key=distances.__getitem__))
            del pool[neutral[-1]]
        return {"quality words": list(quality)[: len(neutral)], "neutral words": neutral}

    def lens(self, pairs: Pairs, min_gap: float | None = None) -> tuple[pd.DataFrame, pd.DataFrame]:
        """`jl.lens` of the ratings, and of `words`. One sweep reads both, for all notebooks."""
        judge, gap = self.judge_for("lens"), self.min_gap if min_gap is None else min_gap
        tokens: list[str | int] = [*judge.ratings, *chain(*self.words.values())]
        table = lens(judge, pairs, tokens=tokens, min_gap=gap)
        digits = table.rating.isin(judge.ratings)
        return table[digits].astype({"rating": int}), table[~digits]

    @cached_property
    def scores(self) -> pd.DataFrame:
        return score(self.judge, self.pairs)

    @cached_property
    def control(self) -> Study:
        """A null: the same weights and documents, on a task with no judging in it.

        The task is to repeat a digit that the text states. No pair is filtered out.
        """
        judge = replace(self.judge.with_template("recall"), name=f"{self.judge.name}, digit task")
        pairs = recall_pairs(self.pairs.articles()).sample(self.profile.samples["control"])
        control = self._beside_it(judge, pairs)
        control.min_gap, control.null_name = 0, "the digit task"
        return control

    @cached_property
    def picking(self) -> set[str]:
        return every_other([self.pairs, self.spare])

    def _obstacle(self, claim: str, table: pd.DataFrame | None, own: str) -> str:
        return own or gate(self.scores, self.scores if table is None else table)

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


def recall_pairs(articles: Iterable[Article], each: int = 2) -> Pairs:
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
