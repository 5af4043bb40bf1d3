"""How much of the judge's behaviour a circuit gives alone.

normalised faithfulness = (patched - ablated) / (model - ablated)
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from judgelab.circuits.circuit import Circuit
from judgelab.circuits.follower import Follower
from judgelab.circuits.forward import Run
from judgelab.circuits.running import RESTORED, STRICT, TESTS, Plan, run_circuits
from judgelab.corpus.pairs import digest
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.judges.readout import Contrast, Metric, joint_readout
from judgelab.judges.token_pair import TokenPair
from judgelab.methods.bootstrap import resample
from judgelab.methods.sites import Groups
from judgelab.sweep.driver import Runner
from judgelab.sweep.pairs import LABELS, SIDES, SomePairs, by_side


def faithfulness(
    judge: Judge,
    pairs: SomePairs,
    circuits: Circuit | Mapping[Hashable, Circuit],
    *,
    test: str = STRICT,
    controls: Iterable[Circuit] = (),
    each: int | None = None,
    metric: Metric = None,
    min_gap: float = 0.05,
    progress: bool = True,
) -> pd.DataFrame:
    """Run circuits, with all other edges carrying the other side's values.

    One row per pair, `circuit` and `side`, with the metric of the whole `model`, of the `ablated`
    one (the other side's) and of the circuit alone (`patched`). `agrees` says whether the
    circuit's top rating is the model's or, for other metrics, whether the two have one sign. Each
    pair also meets `each` of the `controls`, or all of them, under the name "random".

    That `test` is "strict". "nodes" also keeps all other edges among the circuit's nodes. Under
    "restored", the other side runs with this side's values on the circuit's edges, and all else
    responds.
    """
    if test not in TESTS:
        raise JudgelabError(f"Use test='strict', 'nodes' or 'restored', not {test!r}.")
    named: Mapping = {"circuit": circuits} if isinstance(circuits, Circuit) else circuits
    follower = Follower(judge, pairs)
    groups = Groups(named, list(controls), each)
    for circuit in groups.members:
        circuit.check(judge.layers, judge.heads)
    plans: dict[int, Plan] = {}

    def measured(run: Run, contrasts: list[Contrast], met: list[int], budget: int) -> list[list]:
        plans.update({n: Plan(groups.members[n], test) for n in met if n not in plans})
        tops = run_circuits(follower.graph, run, [plans[n] for n in met], budget // 4)
        tokens, apart = joint_readout([contrast.readout for contrast in contrasts])
        logits = follower.graph.network.logits(tops.flip(1) if test == RESTORED else tops, tokens)
        found = []
        for contrast, own in zip(contrasts, apart(logits.cpu().double()), strict=True):
            values = contrast.readout.reduce(own)
            choice = contrast.readout.choice
            patched = contrast.measure(values).tolist()
            agrees = (choice(values) == choice(contrast.sides)).tolist()
            found.append(
                [
                    (n, side, patched[i][side], agrees[i][side])
                    for i, n in enumerate(met)
                    for side in SIDES
                ]
            )
        return found

    def rows(
        _: Runner, pairs: list[TokenPair], run: Run, contrasts: list[Contrast], budget: int
    ) -> list[list]:
        """The circuits that all pairs meet run on all at once, and each pair's others together."""
        met = [set(groups.met_by(*pair.texts)) for pair in pairs]
        found = measured(run, contrasts, sorted(common := set.intersection(*met)), budget)
        for n, own in enumerate(met):
            if others := sorted(own - common):
                found[n] += measured(run.of_pair(n), [contrasts[n]], others, budget)[0]
        return list(map(sorted, found))

    edges = digest([sorted(circuit.edges) for circuit in groups.members])
    settings = {"version": 1, "edges": edges, **groups.settings}
    columns = ["group", "side", "patched", "agrees"]
    settings |= {} if test == STRICT else {"test": test}
    table = follower.sweep("circuit", settings, columns, rows, metric, min_gap, progress)
    return table[LABELS].assign(
        circuit=table.group.map(groups.names),
        side=table.side.map(SIDES),
        model=by_side(table, table.side),
        ablated=by_side(table, 1 - table.side),
        patched=table.patched,
        agrees=table.agrees.astype(bool),
    )


def recovered(runs: pd.DataFrame, by: str | Sequence[str] = ()) -> Any:
    """Draws of normalised faithfulness, from rows of `faithfulness`.

    It is the share of the summed gap. A mean of each pair's share would be ruled by tiny gaps.
    """
    gap = runs.model - runs.ablated
    rows = runs.assign(gap=gap.abs(), back=np.sign(gap) * (runs.patched - runs.ablated))
    return resample(rows, "back", by) / resample(rows, "gap", by)
