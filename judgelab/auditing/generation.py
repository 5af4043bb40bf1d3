"""Let a judge write its rationale, up to the cue, so that it can be read at its rating.

Each side of a pair gets its own rationale, written greedily. Every method then holds it fixed: a
patch can change how the judge reads its rationale, but not what it wrote.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

import pandas as pd
import torch

from judgelab.corpus.pairs import Pair, Pairs, digest
from judgelab.engine import choose_engine
from judgelab.engine.batches import within_memory
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.prompts import is_thinking
from judgelab.sweep.driver import Runner, progress_bar
from judgelab.sweep.store import Store


@within_memory("rationales")
def with_rationales(
    judge: Judge, pairs: Iterable[Pair], tokens: int, *, progress: bool = True
) -> tuple[Pairs, dict[str, bool]]:
    """The pairs with `rationales` of at most that many tokens.

    Also gives, for each distinct prompt, whether the judge came to the cue by itself.
    """
    if judge.edits:
        raise JudgelabError(f"{judge.name} has lasting edits, which a rationale would not carry.")
    pairs, store = Pairs(pairs), None if judge.has_user_hooks() else Store.default()
    name = f"rationale-{digest(judge.fingerprint(), judge.template.cue, tokens)}"
    written: dict[str, tuple[str, bool]] = {}

    def rationale(pair: Pair, summary: str) -> str:
        ids = judge.prompter.opening(pair.document, summary, pair.criterion, pair.fields).ids
        if (key := digest(ids)) not in written:
            table = store.get(name, key) if store else None
            if table is None or (table.ended[0] and is_thinking(table.text[0])):
                table = pd.DataFrame([_write(judge, ids, tokens)], columns=["text", "ended"])
                if store:
                    store.put(name, key, table)
            written[key] = table.text[0], bool(table.ended[0])
        return written[key][0]

    done = [
        replace(pair, rationales=(rationale(pair, pair.summary), rationale(pair, pair.corrupted)))
        for pair in progress_bar("rationales", len(pairs), progress, pairs)
    ]
    return Pairs(done), {key: ended for key, (_, ended) in written.items()}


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
        new.append(int(runner.engine.read(ids + new, len(ids + new) - 1).logits.argmax()))
        text = runner.judge.tokenizer.decode(new)
    return found[1] if (found := _NUMBER.match(text)) else ""
