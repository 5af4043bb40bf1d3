"""Let a judge write its rationale, up to the cue, so that it can be read at its rating.

Each side of a pair gets its own rationale, written greedily. Every method then holds it fixed: a
patch can change how the judge reads its rationale, but not what it wrote.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import pandas as pd
import torch

from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.engine import choose_engine
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.prompts import is_thinking
from judgelab.sweep.driver import Runner, Sweep, Task


def with_rationales(
    judge: Judge, pairs: Iterable[Pair], tokens: int, *, progress: bool = True
) -> tuple[Pairs, dict[str, bool]]:
    """The pairs with `rationales` of at most that many tokens.

    Also gives, for each distinct prompt, whether the judge came to the cue by itself.
    """
    if judge.edits:
        raise JudgelabError(
            f"{judge.name} has persistent interventions, which a rationale would not carry."
        )
    pairs, keys, groups = Pairs(pairs), dict[str, list[str]](), []
    for pair in pairs:
        openings = [
            judge.prompter.opening(pair.document, text, pair.criterion, pair.fields).ids
            for text in (pair.summary, pair.corrupted)
        ]
        keys[pair.id] = [digest(ids) for ids in openings]
        # A rationale takes seconds, so each is stored alone.
        groups += [[Task(digest(ids), digest(ids), ids)] for ids in openings]
    groups = list({group[0].key: group for group in groups}.values())

    weights, written = judge.fingerprint(), dict[str, pd.DataFrame]()
    name, runner = (
        f"rationale-{digest(weights, judge.template.cue, tokens)}",
        Runner(judge, "hooks"),
    )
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
    cue, prompt = judge.template.cue, torch.tensor([ids], device=judge.model.device)

    def reply(run: torch.Tensor) -> str:
        """Decoded after the prompt's end, since a tokenizer may drop a text's first space."""
        end, whole = (
            judge.tokenizer.decode(part, skip_special_tokens=True)
            for part in (ids[-1:], run[0, len(ids) - 1 :])
        )
        return whole.removeprefix(end)

    def cue_in(text: str) -> int | None:
        """Where the cue first stands outside a thought."""
        places = (found.start() for found in re.finditer(re.escape(cue.strip()), text))
        return next((place for place in places if not is_thinking(text[:place])), None)

    def at_cue(run: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([cue_in(reply(run)) is not None], device=run.device)

    run = judge.model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        repetition_penalty=1.0,
        max_new_tokens=tokens,
        pad_token_id=0,  # one prompt is never padded
        stopping_criteria=[at_cue],
    )
    place = cue_in(reply(run))
    text, found = reply(run)[:place], place is not None
    lead = cue[: len(cue) - len(cue.lstrip())]
    return text.removesuffix(lead) + ("" if found or lead else "\n"), found


_NUMBER = re.compile(r"\s*(\d+(?:[.,]\d+)?)")


def check_written_numbers(judge: Judge, pairs: Iterable[Pair]) -> None:
    """Refuse a judge that writes 0.75 where we would read 0, or mostly numbers off its scale."""
    words = judge.template.words
    if not all(word.isdecimal() for word in words):
        return
    runner = Runner(judge.with_template("plain"), choose_engine(judge, None))  # a "1" stays whole
    prompts = sorted({tuple(ids) for pair in pairs for ids in judge.encode(pair)})
    written = [_number_after(runner, list(ids)) for ids in prompts]
    strange = [n for n in written if n and float(n.replace(",", ".")) not in map(float, words)]
    misread = [number for number in strange if number.startswith(tuple(words))]
    if misread or 2 * len(strange) > len(written):
        raise JudgelabError(
            f"{judge.name} answers {(misread or strange)[0]}, and the template's ratings are "
            f"{', '.join(words)}. judgelab reads whole numbers up to 10: ask for those in the "
            "prompt, and list them as `ratings`."
        )


def _number_after(runner: Runner, ids: list[int]) -> str:
    """The number that the judge writes next, greedily, or ""."""
    new: list[int] = []
    text = ""
    while len(new) < 5 and re.fullmatch(r"\s*(\d+[.,]?\d*)?", text):
        new.append(int(runner.read_last(ids + new).logits.argmax()))
        text = runner.judge.tokenizer.decode(new)
    return found[1] if (found := _NUMBER.match(text)) else ""
