"""All that a method knows of a pair: two lists of token ids, where they differ, and a readout.

A `Pair` under a judge's template is one source of these, and a `PromptPair` is another.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from os.path import commonprefix

from judgelab.corpus.edits import find_edits
from judgelab.corpus.pairs import AnyPair, PromptPair, digest
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.prompts import Prompt
from judgelab.judges.readout import Custom, Difference, Metric, Ratings, Readout, Reward


@dataclass(frozen=True, eq=False)
class TokenPair:
    id: str
    document_id: str
    prompts: tuple[Prompt, Prompt]
    texts: tuple[str, str]
    """The part of each prompt that holds all differences."""
    readout: Readout
    key: str
    """Decides the pair's results, beside the judge and the method."""
    shard: str
    """Shared by the pairs of one document."""
    right: int = 0
    """How many of the readout's answers are right, where the others are foils."""

    @property
    def clean(self) -> list[int]:
        return self.prompts[0].ids

    @property
    def corrupt(self) -> list[int]:
        return self.prompts[1].ids

    @property
    def sides(self) -> tuple[list[int], list[int]]:
        return self.clean, self.corrupt

    @cached_property
    def first(self) -> int:
        """The first position at which the prompts differ, or else the corrupt one's last."""
        return min(len(commonprefix(self.sides)), len(self.corrupt) - 1)

    @cached_property
    def edited(self) -> list[int]:
        """Every corrupt token of an edited word; for a deletion, the token that follows it.

        None lies before the prompts first differ. The "1" of 14 -> 17 is the same in both runs, so
        its effect would be 0 by construction.
        """
        positions = set()
        for edit in find_edits(*self.texts):
            start, end = edit.corrupt
            end = start + len(self.texts[1][start:end].rstrip())  # that space is the next token's
            positions.update(self.prompts[1].tokens_in(start, end))
        return sorted({max(self.first, position) for position in positions})

    @cached_property
    def counterparts(self) -> list[int | None]:
        return counterparts(*self.sides)

    @property
    def content(self) -> tuple[range, range]:
        """Each side's tokens of its text or, for whole prompts, from first to last difference."""
        if self.prompts[0].text != self.texts[0]:
            return self.prompts[0].tokens_of(self.texts[0]), self.prompts[1].tokens_of(
                self.texts[1]
            )
        ending = len(commonprefix([ids[: self.first : -1] for ids in self.sides]))
        return range(self.first, len(self.clean) - ending), range(
            self.first, len(self.corrupt) - ending
        )


def tokenize(judge: Judge, pair: AnyPair, metric: Metric = None) -> TokenPair:
    if not isinstance(pair, AnyPair):
        raise JudgelabError(f"Give one Pair or PromptPair, not a {type(pair).__name__}.")
    prompts = judge.prompts(pair)
    ids = [prompt.ids for prompt in prompts]
    readout = readout_of(judge, pair, metric)
    if isinstance(pair, PromptPair):
        key = digest(ids, pair.answers, pair.foils)
        texts = (pair.clean, pair.corrupt)
        shard = digest(pair.clean)
        return TokenPair(
            pair.id, pair.document_id, prompts, texts, readout, key, shard, len(pair.answers)
        )
    texts = prompts[0].judged, prompts[1].judged
    shard = digest(pair.document or pair.summary)
    return TokenPair(pair.id, pair.document_id, prompts, texts, readout, digest(ids, *texts), shard)


def readout_of(judge: Judge, pair: AnyPair | None, metric: Metric = None) -> Readout:
    if judge.is_reward_model:
        if metric not in (None, "expected"):
            raise JudgelabError(f"{judge.name} has one metric, its score. Leave out metric=.")
        return Reward([0])
    if callable(metric) and judge.is_spelled_out:
        raise JudgelabError("A metric of your own needs ratings of one token. Use a smaller scale.")
    answers = _answer_ids(judge, pair) if isinstance(pair, PromptPair) else judge.rating_ids
    if callable(metric):
        return Custom(answers, metric)
    if isinstance(pair, PromptPair):
        return Difference(answers, len(pair.answers), metric or "logit_diff")
    return Ratings(answers, judge.ratings, metric or "expected")


def _answer_ids(judge: Judge, pair: PromptPair) -> list[int]:
    ids = []
    words = *pair.answers, *pair.foils
    ending = " ".join(pair.clean[-40:].split(" ")[-2:])  # no token reaches further back
    for word, token in zip(words, judge.prompter.next_ids(ending, words), strict=True):
        if token is None:
            raise JudgelabError(
                f"In pair {pair.id!r}, {word!r} is not one token for {judge.name}. Choose another "
                "word, and mind that a word in running text starts with its space."
            )
        ids.append(token)
    return ids


def reader_for(judge: Judge, pairs: Iterable[AnyPair]) -> Judge:
    """The judge as it reads these pairs. Whole prompts owe nothing to its template."""
    kinds = {isinstance(pair, PromptPair) for pair in pairs}
    if len(kinds) > 1:
        raise JudgelabError("PromptPairs and Pairs have different metrics. Run each kind alone.")
    return judge.with_template("plain") if True in kinds else judge


def counterparts(clean: list[int], corrupt: list[int]) -> list[int | None]:
    """For each corrupt position, the clean one, or None where the token was inserted.

    Prompts of one length match by index. Otherwise equal stretches match one to one, and a
    replaced stretch matches by offset, up to its last clean token.
    """
    if len(clean) == len(corrupt):
        return list(range(len(corrupt)))
    same = len(commonprefix([clean, corrupt]))
    ending = len(commonprefix([clean[same:][::-1], corrupt[same:][::-1]]))
    a = clean[same : len(clean) - ending]
    b = corrupt[same : len(corrupt) - ending]
    matches: list[int | None] = list(range(same))
    for tag, i, j, k, m in SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        matches += [None if tag == "insert" else same + min(i + n, j - 1) for n in range(m - k)]
    return [*matches, *range(len(clean) - ending, len(clean))]
