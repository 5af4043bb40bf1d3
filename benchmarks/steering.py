"""64 strengths at 200 tokens, on replay and as one pass each: python benchmarks/steering.py [judge]

Replay's time includes reading the prompt.
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import torch

import judgelab as jl
from judgelab.bias.steering import pushed, pushes
from judgelab.bias.study import STEERED
from judgelab.judges.readout import expected_rating
from judgelab.judges.token_pair import readout_of
from judgelab.sweep.driver import Runner

TOKENS = 200
STRENGTHS = np.linspace(-200, 200, 64)
RUNS = 5


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    judge = jl.load_judge(*sys.argv[1:2] or ["pocket-multi"]).as_grader()
    ids = judge.prompter.build(jl.load_pairs()[0].document * 3, "It is.", "").ids[-TOKENS:]
    tokens = torch.tensor([ids], device=judge.model.device)
    readout = readout_of(judge, None)
    vector = np.random.RandomState(0).normal(size=judge.width)
    for depth in (0.25, *STEERED):
        direction = jl.Direction("random", round(depth * judge.layers) - 1, vector)
        edits = pushes(judge, ((direction, strength) for strength in STRENGTHS))
        works = (
            lambda: judge.model(tokens, use_cache=False, logits_to_keep=1).logits.cpu(),
            lambda edits=edits: pushed(Runner(judge, "replay"), ids, edits, readout),
        )
        plain, replay = (statistics.median(seconds(work) for _ in range(RUNS)) for work in works)
        hooks, fast = (
            [
                expected_rating(values, judge.ratings).item()
                for values, _ in pushed(Runner(judge, name), ids, edits[::21], readout)
            ]
            for name in ("hooks", "replay")
        )
        print(
            f"Layer {direction.layer}: {len(edits) * plain:.1f} s against {replay:.2f} s, or "
            f"{len(edits) * plain / replay:.0f} times, at {1000 * plain / TOKENS:.1f} ms a token. "
            f"Scores differ from hooks' by at most {np.abs(np.subtract(hooks, fast)).max():.0e}."
        )
