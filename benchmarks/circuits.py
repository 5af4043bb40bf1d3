"""Edge scores, circuit runs and the search beside their floors: python benchmarks/circuits.py

The floors count multiply-adds as floor.py does, but leave out attention: the prompts are short.
"""

import argparse
import os
import resource
import time
from functools import partial
from itertools import islice, product
from os.path import commonprefix

import numpy as np
import pandas as pd
import torch
from floor import best_rate
from timing import swept, timed

import judgelab as jl
from judgelab.circuits.graph import ALL, Numbering
from judgelab.circuits.search import Search
from judgelab.judges.interventions import place

STEPS = 5
ENDINGS = [f"{n:02}" for n in range(100)]


def greater_than(judge: jl.Judge, count: int) -> list[jl.PromptPair]:
    def splits(century: int, year: int) -> bool:
        return judge.tokenizer.tokenize(f" {century}{ENDINGS[year]}")[-1] == ENDINGS[year]

    def pair(century: int, year: int) -> jl.PromptPair:
        event = ["drought", "siege", "voyage", "famine", "dispute", "reign"][year % 6]
        frame = f"The {event} went on from the year {century}{{}} until the year {century}"
        prompts = frame.format(ENDINGS[year]), frame.format("01")
        return jl.PromptPair(
            f"{century}/{year}", *prompts, ENDINGS[year + 1 :], ENDINGS[: year + 1]
        )

    years = (each[::-1] for each in product(range(2, 99), range(11, 18)))
    return [
        pair(c, y) for c, y in islice((x for x in years if splits(*x) and splits(x[0], 1)), count)
    ]


def task_pairs(judge: jl.Judge, count: int) -> list[jl.Pair]:
    tasks = "sentiment", "acceptability", "entailment"
    return [p for task in tasks for p in jl.load_task_pairs(task, length=judge.length)][:count]


def unavoidable(judge: jl.Judge, pairs: list, circuits: dict[int, jl.Circuit]) -> pd.Series:
    """Multiply-adds. What precedes a pair's first difference runs once for all that share it."""
    weights = [(name, w.numel()) for name, w in judge.model.base_model.named_parameters()]
    mlp, attention = (sum(n for name, n in weights if part in name) for part in ("mlp.", "attn."))
    starts = [commonprefix(judge.encode(pair)) for pair in pairs]
    before = len({tuple(ids[: n + 1]) for ids in starts for n in range(len(ids))}) * (
        mlp + attention
    )
    tails = [
        span
        for p, ids in zip(pairs, starts, strict=True)
        for span in jl.spans(judge, p)[len(ids) :]
    ]
    tokens = pd.Series(tails).value_counts().to_dict() | {ALL: len(tails)}
    logits = len(pairs) * judge.model.config.vocab_size * judge.width
    one_pass = len(tails) * (mlp + attention) + logits
    senders = [1 + layer * (judge.heads + 1) for layer in range(judge.layers)]
    products = (
        len(tails) * sum(3 * judge.heads * n + n + judge.heads for n in senders) * judge.width
    )
    counts = {
        "edge scores, one gradient": 2 * 2 * one_pass + products,
        f"edge scores, {STEPS} steps": (STEPS + 1) * 2 * one_pass + products,
    }
    for size, circuit in circuits.items():
        within = [edge for edge in circuit.edges if not edge.across]
        sums = sum(tokens.get(edge.target, 0) for edge in within) * judge.width
        nodes = sum(
            tokens.get(span, 0) * (mlp if place(node)[1] is None else attention / judge.heads)
            for node, span in {(edge.receiver, edge.target) for edge in within}
            if node != "logits"
        )
        counts[f"a circuit of {size:,} edges"] = 2 * (one_pass + nodes / judge.layers + sums)
    return pd.Series(counts) + before


@torch.no_grad()
def circuit_speeds(names: tuple = ("gpt2", "pocket-multi"), counts: tuple = (8, 200)) -> None:
    for name in names:
        judge = jl.load_judge(name)
        if name == "gpt2":
            pairs = greater_than(judge, max(counts))
            sizes = [200]
            options = {"metric": "prob_diff"}
            graph = {"positions": False}
        else:
            judge = judge.with_format("rating")
            pairs = task_pairs(judge, max(counts))
            sizes = [200, 5000]
            options = {}
            graph = {}
        edges = swept(jl.edge_scores, judge, pairs[:4], top=50_000, **options, **graph)
        circuits = {size: jl.find_circuit(edges, size) for size in sizes}
        methods = [partial(jl.edge_scores, steps=n, **graph) for n in (1, STEPS)]
        methods += [partial(jl.faithfulness, circuits=circuit) for circuit in circuits.values()]
        for some in (pairs[:count] for count in counts):
            rate = best_rate(judge)
            work = unavoidable(judge, some, circuits)
            seconds = [timed(partial(swept, m, judge, some, **options))[0] for m in methods]
            table = pd.DataFrame({"seconds": seconds}, work.index)
            table["over the floor"] = table.seconds / work * max(rate, best_rate(judge))
            print(f"\n{name}, {len(some)} pairs, {peak():.1f} GB at most so far:")
            print(table.to_string(float_format="{:.3g}".format), flush=True)


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def search_speed(layers: int = 48, heads: int = 40) -> None:
    """On random scores with a heavy tail, for the graph of a model of Qwen2.5-14B's shape."""
    size = Numbering(layers, heads).size
    start = time.perf_counter()
    scores = np.random.default_rng(0).standard_cauchy(size)
    edges = Numbering(layers, heads).codes(np.arange(size))
    numbers = np.flatnonzero(edges.forward)
    found = Search(edges[numbers], layers, heads)(scores[numbers], 50_000)
    seconds = time.perf_counter() - start
    print(f"\n{len(found):,} of {size:,} edges are found in {seconds:.0f} s and {peak():.1f} GB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--judges", nargs="*", default=["gpt2", "pocket-multi"])
    parser.add_argument("--pairs", type=int, nargs="+", default=[8, 200])
    parser.add_argument("--search", action="store_true", help="time the search alone")
    given = parser.parse_args()
    os.environ["JUDGELAB_SHIPPED"] = "0"
    search_speed() if given.search else circuit_speeds(given.judges, given.pairs)
