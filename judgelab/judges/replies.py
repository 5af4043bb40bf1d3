"""Find the score in what a judge wrote. A reply that leaves any doubt has none."""

import math
import re

from judgelab.judges.prompts import THOUGHT, is_thinking
from judgelab.judges.template import Template

_MARKS = r"""[\s*_`"'\[\](){}<>#]*"""
_NUMBER = (
    r"(?P<score>-?\d*\.?\d+)(?P<top>%|\**\s?\(?(?:/|out of|of) ?\d+)?+"
    r"(?!\w|\) \w|[.,:/–-]\d| to \d|\. .*\n+2\. )"
)
"""Not the start of a range or of a numbered list."""
_LABEL = r"(?:(?:my|the|final|overall|total)[ _])*(?:score|rating|grade|verdict)"
_LABEL += r"(?: \([^()\n]*\)| is)?[\s*\"'\]]*[:=>]?"


def written_score(
    reply: str, template: Template, after_cue: bool = False, cut: bool = False
) -> tuple[float, int]:
    """The score and its place in the reply, or NaN.

    `after_cue` says that the reply follows the cue, and `cut` that it met the limit of tokens.
    """
    if is_thinking(reply):
        return math.nan, 0
    start = reply.rfind(THOUGHT) + len(THOUGHT) if THOUGHT in reply else 0
    text = " " * start + reply[start:]
    for pattern in _patterns(template, after_cue, cut):
        if matches := list(re.finditer(pattern, text, re.IGNORECASE | re.MULTILINE)):
            scores = {_value(match, template) for match in matches}
            return (scores.pop() if len(scores) == 1 else math.nan), matches[-1].start("score")
    return math.nan, 0


def _patterns(template: Template, after_cue: bool, cut: bool) -> list[str]:
    """The places where a score may stand, from the surest down. The first that matches decides."""
    score = _NUMBER
    if template.answers:
        words = "|".join(map(re.escape, sorted(template.words, key=len, reverse=True)))
        score = rf"(?P<score>{words})(?![\w>=])"
    if after_cue:
        return [rf"\A{_MARKS}{score}"]
    if min(map(len, template.answers or ["no"])) == 1:
        score += r"(?-i:(?! [a-z]))"  # "Answer A is shorter" is no verdict
    score += r"(?=[\s\S]{2})" if cut else ""
    cue = _MARKS.join(map(re.escape, re.findall(r"\w+|[^\w\s]", template.cue))) or _LABEL
    sentence = r"[.!,] "
    cued = [
        rf"{at}{_MARKS}{label}{_MARKS}{score}" for at in ("^", sentence) for label in (cue, _LABEL)
    ]
    cued.append(rf"\[\[{score}\]\]")
    if (
        template.cue.strip()[-1:] not in ":"
    ):  # such as "[RESULT]", which no sentence holds by chance
        cued.append(rf"{cue}{_MARKS}{score}")
    alone = [rf"^{_MARKS}{score}{_MARKS}[.!]?{_MARKS}$"]
    if template.answers:
        alone.append(rf"\A{_MARKS}{score}{_MARKS}[.,!]")
    else:
        alone.append(rf"(?<![\w.]){score}(?(top)|(?!)){_MARKS}[.!]?\s*\Z")
    return cued if cut else cued + alone


def _value(match: re.Match, template: Template) -> float:
    if template.answers:
        return template.ratings[
            [*map(str.casefold, template.words)].index(match["score"].casefold())
        ]
    top = re.sub(r"\D", "", (match["top"] or "").replace("%", "100"))
    low = template.ratings[0]
    high = template.ratings[-1]
    score = float(match["score"])
    return score if low <= score <= high and float(top or high) == high else math.nan
