"""What an audit will take, from its prompts' lengths and the speed of one matrix product."""

import time
from collections.abc import Iterable
from itertools import pairwise
from os.path import commonprefix

import torch

from judgelab.auditing.audit import TRACED, WINDOW_COST, Audit
from judgelab.auditing.diagnosis import CALIBRATING
from judgelab.auditing.pairwise import PairwiseAudit
from judgelab.corpus.pairs import Pair, Pairs
from judgelab.engine.families import can_replay
from judgelab.judges.judge import Judge

OVERHEAD = 1.25
"""A real run's time over that of its matrix products alone. Three audits on a CPU gave 1 to 2."""
_COUNTED = 20
"""Documents whose tokens are counted. The others are taken to be like them."""


def forecast(audit: Audit | PairwiseAudit, device: torch.device) -> tuple[float, float]:
    """Seconds with an empty store, and bytes of the device's memory."""
    judge, model, rubric = audit.judge, audit.judge.model, audit.rubric
    size, config = model.num_parameters(), model.config.get_text_config()
    others = audit.harmless + audit.unedited if isinstance(audit, Audit) else audit.cued
    asked = (
        audit.errors if audit.quick and isinstance(audit, PairwiseAudit) else audit.errors + others
    )
    tokens, prompts, longest = _read(judge, asked)
    written = prompts * rubric.written
    if isinstance(audit, Audit) and not audit.quick:
        documents = len(audit.unedited.by_document())
        tokens *= 1 + min(1, CALIBRATING / documents)
        cued, other = _read(judge, audit.cued), (0.0, 0.0, 0)
        if audit.other_pairs:
            other = _read(judge.with_template(audit.other.template), audit.other_pairs)
            written += other[1] * audit.other.written
        written += cued[1] * rubric.written
        traced = audit.errors.sample(TRACED)
        patches = len(traced) + (WINDOW_COST if traced else 0)
        patched = patches * (1 if can_replay(model) else longest / 10)
        tokens += cued[0] + other[0] + _read(judge, traced)[0] + patched * judge.layers
    if written:  # each rationale reads its whole prompt, is written, and is read again
        tokens += written * (2 + longest / (rubric.written or written / prompts))
    batched, alone = (_seconds_per_weight(rows, device, model.dtype) for rows in (256, 1))
    seconds = OVERHEAD * size * (tokens * batched + written * alone)
    shared = getattr(config, "num_key_value_heads", None) or judge.heads
    cache = 2 * judge.layers * judge.width * shared / judge.heads * (longest + rubric.written)
    working = 2**32 if device.type == "cuda" else 5 * 2**28
    return seconds, (size + 3 * cache) * model.dtype.itemsize + working


def _read(judge: Judge, pairs: Iterable[Pair]) -> tuple[float, float, int]:
    """The tokens to compute, the distinct prompts, and the longest one's length."""
    groups = list(Pairs(pairs).by_document().values())
    counted = (ids for group in groups[:_COUNTED] for pair in group for ids in judge.encode(pair))
    prompts, scale = sorted(set(map(tuple, counted))), max(1, len(groups) / _COUNTED)
    shared = sum(len(commonprefix(both)) for both in pairwise(prompts)) * can_replay(judge.model)
    lengths = list(map(len, prompts))
    answers = len(prompts) * len(judge.prompter.spelling.prefixes) if judge.is_spelled_out else 0
    return (sum(lengths) - shared + answers) * scale, len(prompts) * scale, max(lengths, default=0)


def _seconds_per_weight(rows: int, device: torch.device, dtype: torch.dtype) -> float:
    """For one token, when that many run together. The matrix is too large for any cache."""
    weights, stream = (torch.ones(n, 4096, device=device, dtype=dtype) for n in (4096, rows))
    times = []
    for _ in range(4):
        start = time.perf_counter()
        (stream @ weights.T)[0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times) / weights.numel() / rows
