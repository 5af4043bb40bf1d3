"""Check that a judge writes the numbers that its template lists, since we read one token."""

import re
from collections.abc import Iterable

from judgelab.corpus.pairs import Pair
from judgelab.engine import choose_engine
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.methods.sweep import Runner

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
