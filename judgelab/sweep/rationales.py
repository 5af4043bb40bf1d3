"""Let a judge write its thought or its rationale, so that it can be read at its rating.

Each side of a pair gets its own rationale, written greedily. Every method then holds it fixed: a
patch can change how the judge reads its rationale, but not what it wrote.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import pandas as pd
import torch

from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.prompts import THINK, THOUGHT, is_thinking
from judgelab.sweep.driver import Runner, Sweep, Task

THOUGHT_TOKENS = 1024


def with_rationales(
    judge: Judge, pairs: Iterable[Pair], tokens: int, *, progress: bool = True
) -> tuple[Pairs, dict[str, bool]]:
    """The pairs with `rationales` of at most that many tokens.

    With 0 tokens it only thinks, for up to `THOUGHT_TOKENS`. Also gives, for each distinct
    prompt, whether the judge came to the end by itself.
    """
    if judge.edits:
        raise JudgelabError(
            f"{judge.name} has persistent interventions, which a rationale would not carry."
        )
    pairs = Pairs(pairs)
    keys = dict[str, list[str]]()
    groups = []
    for pair in pairs:
        openings = [judge.prompter.opening(*side).ids for side in judge.prompter.sides(pair)]
        keys[pair.id] = [digest(ids) for ids in openings]
        # A rationale takes seconds, so each is stored alone.
        groups += [[Task(digest(ids), digest(ids), ids)] for ids in openings]
    groups = list({group[0].key: group for group in groups}.values())

    weights = judge.fingerprint()
    written = dict[str, pd.DataFrame]()
    name = f"rationale-{digest(weights, judge.template.cue, tokens, judge.prompter.opens_thought)}"
    runner = Runner(judge, "hooks")
    sweep = Sweep(name, runner, weights, partial(_write_each, tokens), progress, is_valid=_is_whole)
    sweep.run(groups, written.__setitem__)
    done = []
    for pair in pairs:
        clean, corrupt = (written[key].text.item() for key in keys[pair.id])
        done.append(replace(pair, rationales=(clean, corrupt)))
    return Pairs(done), {key: bool(rows.ended.item()) for key, rows in written.items()}


def _is_whole(rows: pd.DataFrame) -> bool:
    """A rationale that ended inside a thought stopped at a cue that is not the answer's."""
    return not (rows.ended.item() and is_thinking(rows.text.item()))


def _write_each(tokens: int, runner: Runner, prompts: list[list[int]]) -> Iterator[pd.DataFrame]:
    for ids in prompts:
        yield pd.DataFrame([_write(runner.judge, ids, tokens)], columns=["text", "ended"])


def _write(judge: Judge, ids: list[int], tokens: int) -> tuple[str, bool]:
    cue = judge.template.cue
    opened = THINK if judge.prompter.opens_thought else ""

    def end_of_thought(text: str) -> int | None:
        """Where the thought has ended, or 0 if the judge answers without one."""
        if THOUGHT in text:
            return text.index(THOUGHT) + len(THOUGHT)
        return None if opened or THINK.startswith(text.lstrip()[: len(THINK)]) else 0

    def cue_in(text: str) -> int | None:
        """Where the cue first stands outside a thought."""
        places = (found.start() for found in re.finditer(re.escape(cue.strip()), text))
        return next((place for place in places if not is_thinking(opened + text[:place])), None)

    if not tokens:
        text, found = _generate(judge, ids, THOUGHT_TOKENS, end_of_thought)
        return text + ("\n\n" if found and text else ""), found
    text, found = _generate(judge, ids, tokens, cue_in)
    lead = cue[: len(cue) - len(cue.lstrip())]
    return text.removesuffix(lead) + ("" if found or lead else "\n"), found


def _generate(
    judge: Judge, ids: list[int], tokens: int, end_in: Callable[[str], int | None]
) -> tuple[str, bool]:
    """The greedy reply up to the place that `end_in` finds, and whether it found one."""
    prompt = torch.tensor([ids], device=judge.model.device)

    def reply(run: torch.Tensor) -> str:
        """Decoded after the prompt's end, since a tokenizer may drop a text's first space."""
        end, whole = (
            judge.tokenizer.decode(part, skip_special_tokens=True)
            for part in (ids[-1:], run[0, len(ids) - 1 :])
        )
        return whole.removeprefix(end)

    def has_ended(run: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([end_in(reply(run)) is not None], device=run.device)

    run = judge.model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        repetition_penalty=1.0,
        max_new_tokens=tokens,
        pad_token_id=0,  # one prompt is never padded
        stopping_criteria=[has_ended],
    )
    place = end_in(reply(run))
    return reply(run)[:place], place is not None
