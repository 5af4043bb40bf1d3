"""What each word of one text did to its rating, with no clean twin.

The tokens after the text are those that ask for the rating. We hide the text from their attention,
and reveal it word by word:

    effect of word i = rating with words 1 to i in sight - rating with words 1 to i - 1

The text's own tokens are computed as ever, so a word is charged with what first shows at it. The
effects sum to the rating minus that with the whole text hidden.
"""

import re

import numpy as np
import pandas as pd

from judgelab.corpus.pairs import ADEQUACY, Pair
from judgelab.engine.families import can_replay
from judgelab.engine.replay import Replay
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.prompts import Fields
from judgelab.judges.readout import Contrast
from judgelab.judges.token_pair import readout_of


def can_explain(judge: Judge) -> bool:
    at_once = not (judge.template.pairwise or judge.template.thinking or judge.is_spelled_out)
    return at_once and can_replay(judge.model) and not judge.has_user_hooks()


def explain(
    judge: Judge, document: str, text: str, criterion: str = ADEQUACY, *, fields: Fields = ()
) -> pd.DataFrame:
    """One row per `word`, with its `start` and `end` in `text`, and its `effect` in rating points.

    A word that lowers the rating has an effect below 0. `attrs` has the `rating`.
    """
    if not can_explain(judge):
        raise JudgelabError(
            f"Cannot explain {judge.name}. That needs a model that the fast engine runs, which "
            "rates one text at once, on a scale up to 10."
        )
    if not (words := list(re.finditer(r"\S+", text))):
        raise JudgelabError("The text is empty. Write one.")
    prompt = judge.prompts(
        Pair("text", "", document, text, text, criterion=criterion, fields=tuple(fields))
    )[0]
    end = min(prompt.tokens_in(*words[-1].span())[-1] + 1, len(prompt.ids) - 1)
    cuts = [min(end, prompt.tokens_in(*word.span())[0]) for word in words]
    logits = Replay(judge).blinded(prompt.ids, end, [*cuts, end])
    whole = Contrast(readout_of(judge, None), logits[-1], logits[-1])
    ratings = whole.measure(whole.readout.values(logits)).numpy()
    table = pd.DataFrame(
        [(word[0], *word.span()) for word in words], columns=["word", "start", "end"]
    )
    table["effect"] = np.diff(ratings)
    table.attrs = {"judge": judge.name, "rating": float(ratings[-1])}
    return table
