"""The ratings' logits, also where "10" is the token "1" and then the token "0".

Then every prompt runs with "1" after it. With q the probability that "0" comes next,

    P(10) = P("1") q        P(1) = P("1") (1 - q)

and 10 gets a column of its own after the vocabulary's, so the probabilities still sum to 1.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge

SCORES_ONLY = (
    "This template's ratings take several tokens to tell apart, which serves scores and audits "
    "alone. To look inside the judge, ask for whole numbers up to 10, or for words that start "
    "differently."
)
Decoder = Callable[[Tensor, list[int] | None], Tensor]
"""From streams to the logits of some tokens, or of all."""


class Answers:
    def __init__(self, judge: Judge) -> None:
        if judge.is_spelled_out:
            raise JudgelabError(SCORES_ONLY)
        self.ids = judge.rating_ids
        self.fork = judge.fork
        self.tokens = judge.prompter.rating_ids if self.fork else self.ids
        """The first token of each rating."""
        self.extra = [self.fork.first] if self.fork else []
        """What to run after the prompt."""
        self.reach = 1 + len(self.extra)
        """How many of a run's last positions decide the rating."""

    def logits(self, decode: Decoder, tails: Tensor, tokens: list[int] | None) -> Tensor:
        """From [..., positions, hidden] to the logits of `tokens`, or of every column.

        Where a rating has two tokens, `tokens` are the ratings.
        """
        if not self.fork:
            return decode(tails[..., -1, :], tokens)
        logits = decode(tails[..., -2, :], None if tokens is None else self.tokens)
        following = decode(tails[..., -1, :], None)
        second = torch.tensor([self.fork.second], device=following.device)
        odds = following[..., second] - following.index_fill(-1, second, -torch.inf).logsumexp(
            -1, keepdim=True
        )
        if tokens is None:
            return self._split(logits, odds)
        signs = [0] * len(self.tokens)
        signs[self.ids.index(self.fork.first)] = -1
        signs[self.fork.place] = 1
        side = logits.new_tensor(signs)
        return logits + side.abs() * F.logsigmoid(side * odds)

    def split_like(self, logits: Tensor, final: Tensor) -> Tensor:
        """Logits over the vocabulary, with 1 and 10 in the proportion that `final` gives them."""
        if not self.fork:
            return logits
        return self._split(logits, final[..., [-1]] - final[..., [self.fork.first]])

    def _split(self, logits: Tensor, odds: Tensor) -> Tensor:
        """`odds` is log(q / (1 - q))."""
        first = self.extra
        split = torch.cat([logits, logits[..., first] + F.logsigmoid(odds)], -1)
        split[..., first] += F.logsigmoid(-odds)
        return split
