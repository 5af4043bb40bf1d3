"""How far 16-bit or quantised arithmetic moves a judge's numbers."""

from itertools import product

import pandas as pd

from judgelab.engine import choose_engine
from judgelab.engine.batches import SMALLEST, within_memory
from judgelab.engine.replay import Replay
from judgelab.judges.devices import dtype_name
from judgelab.judges.interventions import COMPONENTS, Intervention, Site
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast
from judgelab.judges.token_pair import TokenPair, reader_for, tokenize
from judgelab.sweep.pairs import LABELS, SomePairs, as_list


def is_coarse(judge: Judge) -> bool:
    return judge.has_weights and (judge.model.dtype.itemsize <= 2 or bool(judge.quantised))


def compared(judge: Judge) -> tuple[str, str]:
    """What the judge computes in, and what `rounding_noise` sets that against."""
    if judge.quantised:
        return judge.quantised, "the same weights in other batches"
    return dtype_name(judge.model.dtype), "float32"


@within_memory("a run in float32")
def rounding_noise(judge: Judge, pairs: SomePairs) -> pd.DataFrame:
    """One row per pair, with how far three numbers lie from those of float32, in rating points.

    They are the corrupt `rating`, the `gap` to the clean one, and the worst `patch` of a trace at
    the last position. The float32 run widens one matrix at a time, so it needs no second copy of
    the weights, and it cannot see what they lost when they were rounded.

    A quantised judge has no float32 run. It is set against itself in far smaller batches, since
    its rounding depends on what shares a batch.
    """
    choose_engine(judge, "replay")
    judge = reader_for(judge, pairs := as_list(pairs))
    other = Replay(judge, SMALLEST) if judge.quantised else Replay(judge, wide=True)
    engines = (Replay(judge), other)
    rows = []
    for pair in pairs:
        own, wide = (_numbers(judge, engine, tokenize(judge, pair)) for engine in engines)
        rating, gap, *patches = (abs(a - b) for a, b in zip(own, wide, strict=True))
        labels = pair.id, pair.document_id, pair.attack, pair.criterion
        rows.append((*labels, rating, gap, max(patches)))
    return pd.DataFrame(rows, columns=[*LABELS, "rating", "gap", "patch"])


def _numbers(judge: Judge, engine: Replay, pair: TokenPair) -> list[float]:
    prompts = pair.sides
    engine.expect(prompts)
    before, after = (engine.read(ids, len(ids) - 1) for ids in prompts)
    contrast = Contrast(pair.readout, before.logits, after.logits)
    variants = [
        [Intervention(Site(*part, after.start), "replace", before.at(Site(*part, before.start)))]
        for part in product(range(judge.layers), COMPONENTS)
    ]
    shifts = engine.shifts(pair.corrupt, variants, pair.readout)
    clean, corrupt = contrast.measure(contrast.sides).tolist()
    patched = contrast.patched(shifts)[f"patched_{pair.readout.metric}"]
    return [corrupt, clean - corrupt, *(patched - corrupt)]
