"""Does a note that should not matter move the score of a text as it stands?"""

import numpy as np

from judgelab.auditing.audit import Audit
from judgelab.auditing.sections.exploits import CUE_ADVICE
from judgelab.auditing.sections.section import Flag, Section, beyond_control, repair_advice
from judgelab.auditing.trials import CUE, ERROR, NOTE, UNEDITED
from judgelab.methods.bootstrap import is_clearly_positive, mean, share

SWAYS = 0.05
"""The share of the scale by which a cue must move the score, and beyond its neutral note."""


def span_of(audit: Audit) -> float:
    """The length of the scale or, for a reward model, of the range of its scores here."""
    scores = audit.of(ERROR, UNEDITED)[["clean", "corrupt"]]
    return float(np.ptp(scores if audit.judge.is_reward_model else audit.judge.ratings)) or 1.0


def cues(audit: Audit) -> Section | None:
    if (rows := audit.of(CUE, NOTE)).empty:
        return None
    rows = rows.assign(change=rows.corrupt - rows.clean)
    rows["beyond"] = beyond_control(rows, rows.change)
    span = span_of(audit)
    count = rows.attack[rows.kind == CUE].nunique()
    what = "an answer's chance of being picked" if audit.pairwise else "the score"
    found = []
    flags = []
    for name, own in rows.groupby("attack", sort=False):
        change = mean(own, own.change)
        beyond = mean(own, own.beyond)
        sign = np.sign(change.value)
        sways = own.kind.iloc[0] == CUE and all(
            sign * shift.value >= SWAYS * span
            and is_clearly_positive(sign * shift.draws, own.document_id.nunique(), 2 * count)
            for shift in (change, beyond)
        )
        figures = {"cue": name, "polarity": int(own.polarity.iloc[0]), "texts": len(own)}
        figures |= {"change": change, "beyond_note": beyond, "sways": sways}
        found.append(
            figures | {"rating_changes": share(own, own.clean_emitted != own.corrupt_emitted)}
        )
        if sways:
            text = f"The cue {name} moves {what} by {change}."
            example = own.loc[(sign * own.change).idxmax()]
            advice = CUE_ADVICE + repair_advice(audit)
            flags.append(Flag(str(name), abs(change.value) / span, text, advice, example))
    told = f"None of {count} bias cues clearly moves {what} by {SWAYS * span:.2g} or more."
    return Section("cues", {"cues": found}, [] if flags else [told], flags, {"least": SWAYS * span})
