"""Teach a judge to give, on some prompts, the answers that it gave on others.

The loss is the KL divergence over its whole answers and anything else, so a 10 of two tokens is
learnt as one rating. For a reward model it is the squared difference of the scores.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from judgelab.engine import choose_engine
from judgelab.engine.network import soft_capped
from judgelab.judges.judge import Judge
from judgelab.judges.lora import Losses, Pack
from judgelab.judges.spelling import with_rest
from judgelab.sweep.driver import Runner

Lesson = tuple[list[int], Tensor]
"""A prompt, and what `answers_of` should give for it."""


def answers_of(judge: Judge, prompts: Sequence[list[int]]) -> list[Tensor]:
    """The probability of each rating and then of anything else, or a reward model's score."""
    runner = Runner(judge, choose_engine(judge, None))
    runner.engine.expect(prompts)
    logits = [runner.read_last(ids).logits.cpu().clone() for ids in prompts]
    if judge.is_reward_model:
        return logits
    return [with_rest(each.log_softmax(-1)[judge.rating_ids]).exp() for each in logits]


def distil(judge: Judge, lessons: Sequence[Lesson]) -> tuple[Pack, Losses]:
    """One step of `fit`."""
    spelling = None if judge.is_reward_model else judge.prompter.spelling
    prefixes = spelling.prefixes if spelling else [()]
    packed = Pack([*ids, *prefix] for ids, _ in lessons for prefix in prefixes)

    def losses(hidden: Tensor, head: Any) -> dict[str, Tensor]:
        ends = hidden[[path[-1] for path in packed.paths]].to(head.weight.dtype)
        logits = soft_capped(judge.model, head(ends).float()).unflatten(0, (len(lessons), -1))
        wanted = torch.stack([target for _, target in lessons]).to(logits)
        if not spelling:
            return {"loss": (logits[:, 0] - wanted).square().mean()}
        given = torch.stack([spelling.log_probs(each) for each in logits])
        return {"loss": torch.nn.functional.kl_div(given, wanted, reduction="batchmean")}

    return packed, losses
