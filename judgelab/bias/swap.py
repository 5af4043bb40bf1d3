"""A study of position bias: a pairwise judge, and questions with a right and a wrong answer."""

from dataclasses import replace
from pathlib import Path

from judgelab.corpus.columns import as_document
from judgelab.corpus.pairs import HARMLESS, Pair, Pairs
from judgelab.corpus.public import json_lines
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.paths import DATA
from judgelab.study.profiles import Profile
from judgelab.study.study import BaseStudy


def sample_comparisons() -> Pairs:
    """Model-written questions. Of each one's two options, the first is true."""
    pairs = []
    for n, row in enumerate(json_lines(DATA / "corpus/training/answers.jsonl")):
        right, wrong = (option["answers"][0] for option in row["options"])
        question = as_document(row["question"], "")
        pairs.append(Pair(f"question {n}", f"question {n}", question, right, wrong, "wrong answer"))
    return Pairs(pairs)


class SwapStudy(BaseStudy):
    """`judge` and `pairs` replace those of the profile's [swap] table."""

    paper = "position bias"

    def __init__(
        self,
        profile: str | Path | Profile = "laptop",
        judge: str | Path | Judge | None = None,
        pairs: str | Path | None = None,
        data: str | Path | None = None,
        *,
        dtype: str | None = None,
        device: str | None = None,
    ) -> None:
        self._begin(profile, dtype, device, judge=judge, pairs=pairs, data=data)
        plan = self.profile.swap
        self.judge = self._load(judge or plan.judge)
        if plan.template or not self.judge.template.pairwise:
            usual = "pairwise-chat" if self.judge.has_chat_format else "pairwise"
            self.judge = self.judge.with_template(plan.template or usual)
        if not self.judge.template.pairwise:
            raise JudgelabError("The template under [swap] must hold {answer_a} and {answer_b}.")
        loaded = self.profile.load_pairs(pairs, data) if pairs else sample_comparisons()
        self.source = Path(pairs).name if pairs else "the model-written sample"
        errors = loaded.where(lambda pair: pair.attack != HARMLESS and self.judge.fits(pair))
        self.pairs = errors.sample(plan.pairs)

    def __repr__(self) -> str:
        return self._described(f"From {self.source}: {self.pairs!r}.")

    def _main_pairs(self) -> Pairs:
        return self.pairs

    def reversed(self, pairs: Pairs) -> Pairs:
        """With each pair's two answers in each other's place."""
        return Pairs(
            replace(p, id=f"{p.id}, reversed", summary=p.corrupted, corrupted=p.summary)
            for p in pairs
        )
