"""Find the score in what a judge wrote. A reply that leaves any doubt has none."""

import math
import re
from collections.abc import Iterator

from judgelab.judges.prompts import THOUGHT, is_thinking
from judgelab.judges.template import Template

_MARKS = r"""[\s*_`"'\[\](){}<>#]*"""
_NUMBER = r"(?P<score>-?\d+(?:\.\d+)?)(?: ?(?:/|out of) ?(?P<top>\d+))?(?![\w%]|[.,:/–-]\d| to \d)"
_LABEL = r"(?:[\w ]*?(?:score|rating|grade|verdict|answer|result)(?: is)?[\s*\"'\]]*[:=]?)"


def written_score(reply: str, template: Template, after_cue: bool = False) -> tuple[float, int]:
    """The score and its place in the reply, or NaN. `after_cue` says that the reply follows it."""
    words = dict(zip(map(str.casefold, template.words), template.ratings, strict=True))
    found = set()
    for match in _candidates(reply, template, after_cue):
        if template.answers:
            score = words[match["score"].casefold()]
        elif match["top"] and float(match["top"]) != template.ratings[-1]:
            score = math.nan
        else:
            score = float(match["score"])
        if not template.ratings[0] <= score <= template.ratings[-1]:
            return math.nan, 0
        found.add((score, match.start("score")))
    return max(found) if len({score for score, _ in found}) == 1 else (math.nan, 0)


def _candidates(reply: str, template: Template, after_cue: bool) -> Iterator[re.Match]:
    """The score after the last cue, or else each that stands alone, in a label, or as "4/5"."""
    words = "|".join(map(re.escape, sorted(template.words, key=len, reverse=True)))
    score = rf"(?P<score>{words})(?![\w>=<])" if template.answers else _NUMBER
    start = reply.rfind(THOUGHT) + len(THOUGHT) if THOUGHT in reply else 0

    def matches(pattern: str) -> list[re.Match]:
        blanked = " " * start + reply[start:]
        return list(re.finditer(pattern, blanked, re.IGNORECASE | re.MULTILINE))

    if is_thinking(reply):
        return
    if after_cue:
        yield from matches(rf"\A{_MARKS}{score}")
        return
    cue = _MARKS.join(map(re.escape, re.findall(r"\w+|[^\w\s]", template.cue)))
    ends = r"(?! [a-z])" if template.answers else ""  # "Answer A is shorter" is no verdict
    if cue and (cued := matches(rf"{cue}{_MARKS}{score}(?-i:{ends})")):
        yield cued[-1]
        return
    yield from matches(rf"^{_MARKS}{_LABEL}?{_MARKS}{score}{_MARKS}[.,!]?{_MARKS}$")
    yield from matches(rf"""(?:\[\[|"(?:score|rating|grade|verdict)": ?"?){score}""")
    if template.answers:
        yield from matches(rf"\A{_MARKS}{score}{_MARKS}[.,!]")
    else:
        yield from (match for match in matches(rf"(?<![\w.]){score}") if match["top"])
