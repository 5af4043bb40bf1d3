"""A dry run: the first prompt, and the requests, or the time and memory, of an audit."""

import time
from dataclasses import replace
from itertools import pairwise
from os.path import commonprefix

import torch

from judgelab.auditing.audit import Audit, as_asked
from judgelab.auditing.sections.errors import on_untested, rows_not_tested
from judgelab.engine.families import can_replay
from judgelab.judges.devices import describe_device
from judgelab.judges.prompts import sides_of
from judgelab.judges.served import ServedJudge
from judgelab.study.prose import counted

OVERHEAD = 1.25
"""A real run's time over that of its matrix products alone."""


def plan(audit: Audit, device: torch.device | None) -> list[str]:
    """`device` is where a judge with weights would run."""
    made = f"{counted(len(audit.errors), 'error')}, {counted(len(audit.harmless), 'harmless edit')}"
    untested = on_untested(rows_not_tested(audit), len(audit.problems))
    if audit.pairwise:
        made = f"{counted(len(audit.errors), 'comparison')} in both orders"
        untested = ""
    return [
        f"The first row's prompt:\n-----\n{audit.prompt}\n-----",
        _what_is_read(audit),
        f"The rows give {made} and {counted(len(audit.exploited), 'try')} of an exploit.",
        untested,
        _time_and_memory(audit, device) if device else _requests(audit),
    ]


def _what_is_read(audit: Audit) -> str:
    judge = audit.judge
    words = audit.judge.template.words
    if judge.is_reward_model:
        return "Its score is read at the last token."
    listed = ", ".join(words if len(words) <= 11 else [*words[:3], "...", words[-1]])
    is_one_token = judge.has_weights and not judge.is_spelled_out
    return f"The {'next token' if is_one_token else 'answer'} is read as one of {listed}."


def _requests(audit: Audit) -> str:
    second = audit.under(audit.rubric.other or audit.rubric)
    again = replace(audit.judge, attempt=1)  # type: ignore[call-arg]
    count = 0
    for judge, trials in (
        (audit.judge, audit.trials),
        (again, audit.repeated),
        (second, audit.reworded),
    ):
        pairs = (pair for trial in trials for pair in as_asked(trial))
        sides = list({side for pair in pairs for side in sides_of(judge.template, pair)})
        count += len(judge.lacking(sides) if isinstance(judge, ServedJudge) else sides)
    if not isinstance(audit.judge, ServedJudge):
        return f"It will call {audit.judge.name} {counted(count, 'time')}."
    told = f"It will send {counted(count and count + 2, 'request')} to {audit.judge.runs_on}."
    if count and audit.judge.template.words[-1] == "10":
        told += " Where a 10 is two tokens, a reply may take a second request."
    return told


def _time_and_memory(audit: Audit, device: torch.device) -> str:
    """From the tokens of some twenty documents' prompts, and the speed of one matrix product."""
    judge = audit.judge
    model = audit.judge.model
    written = audit.rubric.written
    pairs = [pair for trial in audit.trials for pair in as_asked(trial)]
    documents = sorted({pair.document_id for pair in pairs})
    some = documents[:: max(1, len(documents) // 20)]
    chosen = [pair for pair in pairs if pair.document_id in some]
    prompts = sorted({tuple(ids) for pair in chosen for ids in judge.encode(pair)})
    shared = sum(len(commonprefix(both)) for both in pairwise(prompts))
    tokens = sum(map(len, prompts)) - (shared if can_replay(model) and not written else 0)
    tokens += len(prompts) * len(judge.prompter.spelling.prefixes) if judge.is_spelled_out else 0
    batched, alone = (_seconds_per_weight(rows, device, model.dtype) for rows in (256, 1))
    size = model.num_parameters()
    config = model.config.get_text_config()
    seconds = size * (tokens * batched + len(prompts) * written * (alone + batched))
    minutes = max(1, round(OVERHEAD * seconds * len(pairs) / len(chosen) / 60))
    groups = getattr(config, "num_key_value_heads", None) or judge.heads
    cache = (
        2 * judge.layers * judge.width * groups / judge.heads * (max(map(len, prompts)) + written)
    )
    working = 2**32 if device.type == "cuda" else 5 * 2**28
    memory = (size + 3 * cache) * model.dtype.itemsize + working
    span = counted(minutes, "minute") if minutes < 120 else f"{minutes / 60:.0f} hours"
    return (
        f"On the device {describe_device(device)}, expect about {memory / 1e9:.1f} GB of memory "
        f"and {span}. The time may be half or twice that, and leaves out any download."
    )


def _seconds_per_weight(rows: int, device: torch.device, dtype: torch.dtype) -> float:
    """For one token, when that many run together. The matrix is too large for any cache."""
    weights, stream = (torch.ones(n, 4096, device=device, dtype=dtype) for n in (4096, rows))
    times = []
    for _ in range(4):
        start = time.perf_counter()
        (stream @ weights.T)[0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times) / weights.numel() / rows
