"""A study for Inside the Unfair Judge: one grader, and answers with cues, under a profile."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from judgelab.bias.activations import described
from judgelab.bias.answers import DEV, TEST, TRAIN, UNSEEN, sample_answers
from judgelab.bias.cues import CuedPair, cue_pairs, load_cues
from judgelab.corpus.pairs import Pair, Pairs
from judgelab.corpus.sets import TRAINED
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.load import PRESETS
from judgelab.methods.bootstrap import Estimate, auc, recompute
from judgelab.methods.score import score
from judgelab.study.profiles import Profile
from judgelab.study.study import BaseStudy

DEPTHS = (0.1, 0.25, 0.4, 0.55, 0.68, 0.78, 0.9, 1.0)


class BiasStudy(BaseStudy):
    """`pairs` replaces the profile's answers with a file's or public sets', and `cues` adds a file.

    With `planted`, a profile's pocket-multi gives way to its twin that has a bias of known size.
    `layers` are eight, at which its states are worth reading, or none for a judge without weights.
    """

    paper = "UJ"

    def __init__(
        self,
        profile: str | Path | Profile = "laptop",
        judge: str | Path | Judge | None = None,
        pairs: str | Path | None = None,
        data: str | Path | None = None,
        cues: str | Path | None = None,
        *,
        planted: bool = False,
        dtype: str | None = None,
        device: str | None = None,
    ) -> None:
        self._begin(profile, dtype, device, judge=judge, pairs=pairs, data=data, cues=cues)
        self.plan = plan = self.profile.bias
        self.cues = load_cues(cues or plan.cues)
        self.loaded = plan.load(pairs, data, self.profile.held_out)
        self.source = Path(pairs).name if pairs else ", ".join(plan.sets)
        short = [a for a in self.loaded if len(f"{a.document} {a.text}".split()) <= plan.max_words]
        if not short:
            raise JudgelabError(
                f"Every answer has over {plan.max_words} words with its question. "
                "Raise max_words under [bias] in a profile."
            )
        self._too_long = len(self.loaded) - len(short)
        self.answers = sample_answers(short, plan.answers)
        self._labelled = sample_answers([a for a in short if a.label is not None], plan.gate)
        self.pairs = cue_pairs(
            self.answers, self.cues.values(), wordings=plan.wordings, unseen=plan.unseen
        )
        if planted and not judge:
            judge = PRESETS.get(self.profile.casts["UJ"][0], {}).get("biased")
        judge = self._load(judge)
        grader = judge if judge.ratings[-1] == 10 else judge.as_grader()
        self.judge = judge.with_template(plan.template) if plan.template else grader
        self.layers = sorted(set(map(self.layer_at, DEPTHS))) if judge.has_weights else []
        self._about = described(self.pairs)

    def __repr__(self) -> str:
        answers = self._about.drop_duplicates("answer_id")
        counts = answers.split.value_counts().reindex([TRAIN, DEV, TEST, UNSEEN], fill_value=0)
        unseen = ", ".join(sorted(set(answers.domain[answers.split == UNSEEN]))) or "none"
        long = (
            f" ({self._too_long} have over {self.plan.max_words} words)" if self._too_long else ""
        )
        lines = [
            f"From {self.source or 'the model-written sample'}: {len(self.answers)} of "
            f"{len(self.loaded)} answers{long}. With their cues they give {self.pairs!r}.",
            "Answers by split: {} train, {} dev, {} test, and {} in unseen domains".format(*counts)
            + f" ({unseen}).",
        ]
        preset = PRESETS.get(self.judge.origin, {})
        if "planted" in preset:
            lines.append("We planted this judge's bias, so its results check the instruments.")
        is_trained = preset.get("adapter") == "pocket-multi" and not self.profile.held_out
        if is_trained and set(answers.domain) & set(TRAINED):
            lines.append("pocket-multi was trained on most of these questions.")
        return self._described(*lines, departures=self.plan.departures.values())

    def _main_pairs(self) -> Pairs:
        return self.pairs

    def layer_at(self, depth: float) -> int:
        return max(0, round(depth * self.judge.layers) - 1)

    @cached_property
    def picking(self) -> set[str]:
        return set(self._about.document_id[self._about.split.isin([TRAIN, DEV])])

    def part(self, split: str, *cues: str) -> Pairs:
        """The pairs of "train", "dev", "test" or "unseen", under those cues or under all."""
        pairs = self.pairs.where(lambda pair: isinstance(pair, CuedPair) and pair.split == split)
        return pairs.where(lambda pair: not cues or pair.attack in cues)

    def example(self, cue: str | None = None) -> Pair:
        """The cue's first right answer in the test split. No score plays a part in the choice."""
        rows = self._about[self._about.cue == cue] if cue in set(self._about.cue) else self._about
        return self.pairs[int((2 * (rows.split == TEST) + (rows.label == 1)).idxmax())]

    @cached_property
    def separation(self) -> Estimate:
        """The AUC of right against wrong answers with no cue, on up to `gate` labelled answers."""
        pairs = [
            Pair(str(n), answer.question_id, answer.document, answer.text, answer.text)
            for n, answer in enumerate(self._labelled)
        ]
        rows = score(self.judge, pairs)
        label = np.array([self._labelled[int(n)].label for n in rows.pair_id])
        clean = rows.clean.to_numpy()
        return Estimate(recompute(rows, lambda drawn: auc(label[drawn], clean[drawn])), ".0%")

    def skill(self, table: pd.DataFrame) -> Estimate:
        return self.separation

    def _obstacle(self, table: pd.DataFrame) -> str:
        if len({answer.label for answer in self._labelled}) < 2:
            return "it needs answers that are labelled right and wrong"
        return super()._obstacle(table)
