"""The probability of each whole answer, from the logits after each of its beginnings.

    P(answer) = the product of its tokens' probabilities x P(it ends there)

An answer ends unless the next token goes on to another answer, or adds a digit to a number. So 1,
10 and 100 differ, though each begins the next.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

Tokens = tuple[int, ...]


class Spelling:
    def __init__(self, spellings: Sequence[Sequence[Tokens]], digits: Sequence[int] = ()) -> None:
        """`spellings` has each rating's token lists. A token among `digits` never ends one."""
        self.spellings = spellings
        self.digits = list(digits)
        self._next: dict[Tokens, set[int]] = defaultdict(set)
        for tokens in (tokens for ways in spellings for tokens in ways):
            for n, token in enumerate(tokens):
                self._next[tokens[:n]].add(token)
            if digits:
                self._next[tokens].update()
        self.prefixes = sorted(self._next)
        """What must be run after a prompt. The first is empty."""
        self.longest = max(map(len, self.prefixes))

    def log_probs(self, logits: Tensor) -> Tensor:
        """From [prefixes, vocabulary] to [ratings + 1]. The last is that of anything else."""
        rows = dict(zip(self.prefixes, logits.float().log_softmax(-1), strict=True))

        def whole(tokens: Tokens) -> Tensor:
            parts = [rows[tokens[:n]][token] for n, token in enumerate(tokens)]
            if tokens in rows:
                onward = torch.tensor([*self._next[tokens], *self.digits], device=logits.device)
                parts.append(rows[tokens].index_fill(0, onward, -torch.inf).logsumexp(0))
            return torch.stack(parts).sum()

        ways = ([whole(tokens) for tokens in each] for each in self.spellings)
        return with_rest(torch.stack([torch.stack(each).logsumexp(0) for each in ways]))


def with_rest(log_probs: Tensor) -> Tensor:
    """With one more entry, for the probability that these leave over."""
    rest = (1 - log_probs.exp().sum()).clamp(min=1e-7).log()
    return torch.cat([log_probs, rest[None]])
