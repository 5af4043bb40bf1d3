"""An engine for ratings of several tokens. It reads, and does not intervene.

Its logits are the log probabilities of the whole answers, and then of anything else.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from judgelab.engine.answers import SCORES_ONLY
from judgelab.engine.interface import Engine, Reading
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge


class WholeAnswers:
    def __init__(self, judge: Judge, engine: Callable[[Judge], Engine]) -> None:
        if judge.edits:
            raise JudgelabError(SCORES_ONLY)
        self.spelling = judge.prompter.spelling
        self.engine = engine(judge.with_template("plain"))

    def expect(self, prompts: Sequence[list[int]]) -> None:
        """A prompt's answers fill a tree already."""

    def read(self, ids: list[int], start: int) -> Reading:
        reading = self.engine.read(ids, start)
        longer = [[*ids, *prefix] for prefix in self.spelling.prefixes[1:]]
        self.engine.expect(longer)
        logits = [self.engine.read(each, len(each) - 1).logits for each in longer]
        found = self.spelling.log_probs(torch.stack([reading.logits, *logits]))
        return replace(reading, logits=found)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise JudgelabError(SCORES_ONLY)

    shifts = defer = gradients = patterns = decode = _refuse
