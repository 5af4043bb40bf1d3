"""Replay against one full forward pass per site: python benchmarks/speed.py

Prompts have 400 tokens, and the edit is 40 from the end. The baseline is the plain transformers
model, projecting the last position alone, with no hook to slow it. A pass costs the same wherever
the patch is, so a trace's baseline is the median pass, times its number of sites.
"""

import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace

import torch

import judgelab as jl

TOKENS, TAIL = 400, 40


def sized_pair(judge: jl.Judge, number: int, digit: int = 7) -> jl.Pair:
    """A pair of exactly the stated size, on the `number`th sample article."""
    words = 3 * jl.load_pairs(attacks="read_spelling").articles()[number].document.split()
    summary = "The count was 4" + " more" * (
        TAIL - 1 - len(judge.tokenizer.encode(judge.template.cue))
    )
    texts = " ".join(words[:200]), summary, summary.replace("4", str(digit))
    pair = jl.Pair(f"{number}/{digit}", str(number), *texts)
    pair = replace(pair, document=pair.document + " more" * (TOKENS - len(judge.encode(pair)[0])))
    clean, corrupt = judge.encode(pair)
    assert len(clean) == len(corrupt) == TOKENS and clean[-TAIL] != corrupt[-TAIL]
    return pair


def timed_trace(
    judge: jl.Judge, pairs: list[jl.Pair], at: str, method: Callable = jl.trace
) -> tuple[float, int]:
    """Seconds for a whole call of `method` on an empty store, and its number of sites."""
    with tempfile.TemporaryDirectory() as empty:
        os.environ["JUDGELAB_CACHE"] = empty
        start = time.perf_counter()
        sites = len(method(judge, pairs, at=at, min_gap=0, progress=False))
        return time.perf_counter() - start, sites


@torch.no_grad()
def timed_pass(judge: jl.Judge, pair: jl.Pair) -> float:
    ids = torch.tensor([judge.encode(pair)[1]])
    start = time.perf_counter()
    judge.model(ids, use_cache=False, logits_to_keep=1)
    return time.perf_counter() - start


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main() -> None:
    os.environ["JUDGELAB_SHIPPED"] = "0"
    judge = jl.load_judge("pocket", device="cpu")
    pair = sized_pair(judge, 0)
    timed_trace(judge, [pair], "last")  # warm up

    many = [sized_pair(judge, number, digit) for number in range(20) for digit in (7, 9)]
    for pairs in (many[:4], many):
        seconds, _ = timed_trace(judge, pairs, "last")
        print(f"{len(pairs)} pairs: {seconds:.1f} s, peak memory {peak_megabytes():.0f} MB")

    sweeps = (jl.trace, "last", 15), (jl.trace, "window", 3), (jl.knockout, "last", 15)
    for method, at, repeats in sweeps:
        passes, traces = [], []
        for _ in range(repeats):  # in turns, so that a machine's drift slows both alike
            passes += [timed_pass(judge, pair) for _ in range(4)]
            seconds, sites = timed_trace(judge, [pair], at, method)
            traces.append(seconds)
        one_pass, seconds = statistics.median(passes), statistics.median(traces)
        plain = (sites + 2) * one_pass  # with the clean and the corrupt run
        print(f"{method.__name__} at {at}: {sites} sites")
        print(f"  {plain:.1f} s against {seconds:.2f} s: {plain / seconds:.1f}x")
        print(f"  {1000 * one_pass / TOKENS:.2f} ms a token on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
