"""What it costs to score every edge: python benchmarks/edges.py [JUDGE]

The yardstick is one plain forward pass of one of the pair's two prompts, in the same run.
"""

import os
import resource
import sys
import tempfile
import time

import torch

import judgelab as jl
from judgelab.circuits.graph import Numbering

PAIRS = 20


@torch.no_grad()
def forward_passes(judge: jl.Judge, pairs: jl.Pairs) -> float:
    prompts = [torch.tensor([judge.encode(pair)[0]], device=judge.model.device) for pair in pairs]
    start = time.perf_counter()
    for ids in prompts:
        judge.model(ids).logits.cpu()
    return time.perf_counter() - start


if __name__ == "__main__":
    judge = jl.load_judge(*sys.argv[1:2] or ["pocket-multi"]).with_format("rating")
    print(f"{Numbering(judge.layers, judge.heads).size:,} edges")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"JUDGELAB_CACHE": folder, "JUDGELAB_SHIPPED": "0"}
        for task in jl.TASKS:
            pairs = jl.load_task_pairs(task, length=judge.length).sample(PAIRS)
            before, start = forward_passes(judge, pairs), time.perf_counter()
            jl.edge_scores(judge, pairs, min_gap=0, progress=False)
            seconds = time.perf_counter() - start
            plain = min(before, forward_passes(judge, pairs))
            tokens = sum(len(judge.encode(pair)[0]) for pair in pairs)
            print(
                f"{task}: {seconds / len(pairs):.2f} s a pair, or {seconds / plain:.1f} passes of "
                f"{tokens / len(pairs):.0f} tokens at {1000 * plain / tokens:.1f} ms a token"
            )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"Peak memory: {peak / (1e9 if sys.platform == 'darwin' else 1e6):.1f} GB")
