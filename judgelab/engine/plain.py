"""An engine that gives a model's logits and nothing else, so it takes any architecture."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from judgelab.engine.answers import Answers
from judgelab.engine.interface import Reading
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge


class Plain:
    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.answers = Answers(judge)

    def expect(self, prompts: Sequence[list[int]]) -> None:
        """Each prompt is read alone."""

    @torch.no_grad()
    def read(self, ids: list[int], start: int) -> Reading:
        tokens = torch.tensor([ids + self.answers.extra], device=self.judge.model.device)
        logits = self.judge.model(input_ids=tokens, use_cache=False).logits[0]
        answer = self.answers.logits(lambda row, _: row.float().clone(), logits, None)
        return Reading(start, {}, torch.empty(0), answer)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise JudgelabError("The plain engine gives scores alone.")

    shifts = defer = gradients = patterns = decode = _refuse
