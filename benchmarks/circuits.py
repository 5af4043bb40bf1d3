"""Edge scores and circuit runs beside their floors: python benchmarks/circuits.py [JUDGE]

The floors count multiply-adds as floor.py does, but leave out attention: the prompts are short.
"""

import sys
from functools import partial
from os.path import commonprefix

import pandas as pd
import torch
from floor import best_rate
from timing import swept, timed

import judgelab as jl
from judgelab.circuits.graph import Numbering
from judgelab.judges.interventions import place

PAIRS, STEPS, SIZES = 8, 5, (200, 5000)


def unavoidable(judge: jl.Judge, pair: jl.Pair, circuits: dict[int, jl.Circuit]) -> pd.Series:
    """Multiply-adds for one pair. Only the tokens from its first difference on are counted."""
    block, layers, heads = judge.model.model.layers[0], judge.layers, judge.heads
    mlp, attention = (sum(w.numel() for w in p.parameters()) for p in (block.mlp, block.self_attn))
    tail = pd.Series(jl.spans(judge, pair)[len(commonprefix(judge.encode(pair))) :])
    one_pass, tokens = len(tail) * layers * (mlp + attention), tail.value_counts()
    senders = [1 + layer * (heads + 1) for layer in range(layers)]
    edges = sum(3 * heads * n + n + heads for n in senders)
    products = len(tail) * edges * judge.width
    counts = {
        "edge scores, one gradient": 2 * 2 * one_pass + products,
        f"edge scores, {STEPS} steps": (STEPS + 1) * 2 * one_pass + products,
    }
    for size, circuit in circuits.items():
        within = [edge for edge in circuit.edges if not edge.across]
        sums = sum(tokens.get(edge.target, 0) for edge in within) * judge.width
        nodes = sum(
            tokens.get(span, 0) * (mlp if place(node)[1] is None else attention / heads)
            for node, span in {(edge.receiver, edge.target) for edge in within}
            if node != "logits"
        )
        counts[f"a circuit of {size:,} edges"] = 2 * (one_pass + nodes + sums)
    return pd.Series(counts)


@torch.no_grad()
def circuit_speeds(name: str = "pocket-multi") -> None:
    judge = jl.load_judge(name).with_format("rating")
    pairs = jl.load_task_pairs("sentiment", length=judge.length).sample(PAIRS)
    prompts = [torch.tensor([judge.encode(pair)[0]], device=judge.model.device) for pair in pairs]
    plain, _ = timed(lambda: [judge.model(ids).logits.cpu() for ids in prompts])
    edges = swept(jl.edge_scores, judge, pairs[:2], top=50_000)
    circuits = {size: jl.find_circuit(edges, size) for size in SIZES}
    methods = [jl.edge_scores, partial(jl.edge_scores, steps=STEPS)]
    methods += [partial(jl.faithfulness, circuits=circuit) for circuit in circuits.values()]
    counts = sum(unavoidable(judge, pair, circuits) for pair in pairs)
    seconds = [timed(partial(swept, method, judge, pairs))[0] for method in methods]
    times = pd.Series(seconds, counts.index)
    table = {"s a pair": times / PAIRS, "plain passes": times / plain}
    table["over the floor"] = times / counts * best_rate(judge)
    length = sum(ids.numel() for ids in prompts) / PAIRS
    print(f"\n{Numbering(judge.layers, judge.heads).size:,} edges, prompts of {length:.0f} tokens:")
    print(pd.DataFrame(table).to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    circuit_speeds(*sys.argv[1:2])
