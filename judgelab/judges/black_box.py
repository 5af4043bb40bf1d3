"""Judges that give a score and nothing else: a Python function, or a model on a server."""

from __future__ import annotations

import math
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from judgelab.corpus.pairs import AnyPair, Pair, check_texts, digest
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.prompts import Prompt, Side, sides_of
from judgelab.judges.replies import written_score
from judgelab.judges.template import Template


class Reply(NamedTuple):
    """The scores are NaN if the `text` holds none. `mass` is NaN without log-probabilities."""

    text: str
    written: float
    expected: float
    mass: float = math.nan
    source: str = "asked here"


@dataclass(frozen=True)
class NoWeights:
    """Stands in for the model and the tokenizer, so that every method which needs them refuses."""

    judge_name: str

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise JudgelabError(
            f"That needs a judge's weights, and {self.judge_name} gives scores only."
        )


@dataclass(frozen=True, eq=False, repr=False)
class BlackBox(Judge):
    attempt: int = 0
    """Another number asks the same prompts anew."""

    has_weights = False
    has_chat_format = True
    is_reward_model = False
    quantised = ""
    max_tokens = None

    def __repr__(self) -> str:
        return f"Judge({self.name!r}, {self.runs_on})"

    def prompts(self, pair: AnyPair) -> tuple[Prompt, Prompt]:
        """What it is given, as text with no tokens."""
        check_texts([pair], f"Ask {self.name}")
        assert isinstance(pair, Pair)
        clean, corrupt = map(self._shown, sides_of(self.template, pair))
        return Prompt(clean, [], np.empty((0, 2))), Prompt(corrupt, [], np.empty((0, 2)))

    def ask(self, sides: Sequence[Side], progress: bool) -> list[Reply]:
        raise NotImplementedError

    def _shown(self, side: Side) -> str:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FunctionJudge(BlackBox):
    """`function` gets a row as a dict. Its results are not stored, as no key tells what it does."""

    function: Callable[[dict[str, str]], Any]
    scale: tuple[float, float] | None
    judged: str = "summary"
    """The key of the text to judge."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """The key for each of a pair's fields. With none, a row has its document and criterion."""

    runs_on = "a Python function"

    @classmethod
    def of(cls, function: Callable, scale: Sequence[float] | None) -> FunctionJudge:
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        try:
            low, high = map(float, scale or (1, 5))
            is_whole = low.is_integer() and high.is_integer() and high - low <= 1000
            step = 1 if is_whole else (high - low) / 100
            ends: list[float] = [int(low), int(high)] if is_whole else [low, high]
            template = Template("{summary}", chat=True, omits_document=True, scale=ends, step=step)
        except (TypeError, ValueError):
            raise JudgelabError(
                f"Give the scale as the lowest and the highest score, such as 1,10, not {scale!r}."
            ) from None
        absent = NoWeights(name)
        bounds = (low, high) if scale else None
        return cls(name, absent, absent, template, function=function, scale=bounds)

    def as_grader(self) -> Judge:
        return self

    def fingerprint(self) -> str:
        """Its code and the plain values that it encloses. What it calls is not seen."""
        code = getattr(self.function, "__code__", None)
        values = [cell.cell_contents for cell in getattr(self.function, "__closure__", None) or ()]
        values += [*code.co_consts, *code.co_names, code.co_code.hex()] if code else []
        return digest(
            self.name, [value for value in values if isinstance(value, str | int | float)]
        )

    def ask(self, sides: Sequence[Side], progress: bool) -> list[Reply]:
        quiet = {} if progress else {"disable": True}
        bar = tqdm(sides, self.name, leave=False, delay=2, **quiet)
        return [self._reply(self.function(self._row(side))) for side in bar]

    def _row(self, side: Side) -> dict[str, str]:
        row = {self.keys.get(name, name): str(text) for name, text in side.fields}
        if not self.keys:
            row = {"document": str(side.document), "criterion": side.criterion} | row
        return row | {self.judged: str(side.text)}

    def _shown(self, side: Side) -> str:
        return f"{self.name}({self._row(side)})"

    def _reply(self, result: Any) -> Reply:
        score = math.nan
        if isinstance(result, str):
            score = written_score(result, self.template)[0]
        elif isinstance(result, Real) or hasattr(result, "__float__"):
            score = float(result)
        low, high = self.scale or (-math.inf, math.inf)
        if not (math.isfinite(score) and low <= score <= high):
            score = math.nan
        return Reply(str(result), score, score)


def find_function(name: str) -> Callable:
    """From "grade.py:grade" or "package.module:grade"."""
    source, _, function = name.rpartition(":")
    try:
        if source.endswith(".py"):
            return runpy.run_path(str(Path(source).expanduser()))[function]
        return resolve_name(name)
    except (OSError, ImportError, KeyError, AttributeError, ValueError) as error:
        raise JudgelabError(
            f"Cannot load the function {name} ({error}). A scale is for a judge such as "
            "grade.py:grade; a model's is in its template."
        ) from None
