"""Every kind of sweep in one process, on a local Ray cluster, and after joining that cluster."""

import ipaddress
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import judgelab as jl
from judgelab.bias.steering import Trial, run_trials
from judgelab.circuits.graph import Edge, Numbering
from judgelab.methods import score as scoring
from judgelab.sweep import cluster
from judgelab.sweep.pairs import Method, sweep
from judgelab.sweep.rationales import with_rationales

folder, judge = Path(sys.argv[1]), jl.load_judge("tiny")
pairs, driver = jl.load_pairs().sample(12, 6), os.getpid()
victim = pairs[5].id


def scored_or_killed(runner, pair):
    (folder / f"{os.getpid()}.pid").touch()
    if pair.id == victim and os.getpid() != driver and not (folder / "killed").exists():
        (folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return scoring._compute(runner, pair)


def sweeps(store):
    os.environ["JUDGELAB_CACHE"] = str(folder / store)
    rater, checker = judge.with_format("rating"), judge.with_format("true-false")
    reviews = jl.load_task_pairs("sentiment", length=rater.length)[:4]
    edges = pd.DataFrame([Numbering(judge.layers, judge.heads).edge(0)])
    edited = judge.with_edits(jl.Intervention(jl.Site(2, "mlp", -1), "add", 0.5))
    grader, cued = judge.as_grader(), jl.cue_pairs(jl.load_answers()[:4])[::9]
    tables = [
        jl.trace(edited, pairs, "window", width=2, min_gap=0),
        sweep(Method("dying", {}, [], scored_or_killed), judge, pairs, "expected", 0, None, False),
        jl.knockout(judge, pairs, ablation="mean", min_gap=0),
        jl.knockout(judge, pairs[:3], "all", top=2, min_gap=0),
        jl.lens(judge, pairs, min_gap=0),
        jl.score_without(judge, pairs, {"one": [(1, 1), "m2"]}, "all"),
        jl.inject(rater, checker, reviews, {"one": ["m2"]}),
        jl.patch_edges(rater, reviews, edges, min_gap=0),
        pd.DataFrame(np.stack(jl.states(judge, pairs, [3]).state)),
        jl.edge_scores(rater, reviews, top=20, min_gap=0),
        jl.faithfulness(
            rater,
            reviews,
            jl.Circuit({Edge("embed", "logits", "last", "last"): 1}, 8, 4),
            min_gap=0,
        ),
        jl.activations(grader, cued, [3]).table,
        run_trials(grader, cued, [Trial(cued[0].cue, 1, jl.Direction("d", 2, np.ones(32)), 3.0)]),
        pd.DataFrame([pair.rationales for pair in with_rationales(judge, pairs[:2], 3)[0]]),
    ]
    return [table.drop(columns=["effect", "estimate"], errors="ignore") for table in tables]


def joined():
    os.environ["JUDGELAB_CACHE"] = str(folder / "joined")
    jl.score(judge, pairs).to_parquet(folder / "joined.parquet")


def main():
    alone = sweeps("alone")
    os.environ[cluster.WORKERS] = "2"
    for found, expected in zip(sweeps("spread"), alone, strict=True):
        assert len(found)
        pd.testing.assert_frame_equal(found, expected, atol=1e-4, rtol=1e-3)
    assert (folder / "killed").exists() and len(list(folder.glob("*.pid"))) >= 3

    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        for link in process.net_connections():
            for end in filter(None, (link.laddr, link.raddr)):
                address = ipaddress.ip_address(end.ip.removeprefix("::ffff:"))
                assert address.is_loopback, (process.name(), link)

    judge.model.lm_head.weight[0, 0] += 1
    with pytest.raises(jl.JudgelabError, match="A worker loaded other weights"):
        jl.score(judge, pairs)

    import ray

    for worker in cluster._pool(2, None, "cpu").workers:
        ray.kill(worker)
    settings = (
        os.environ | cluster._LOOPBACK | {cluster.ADDRESS: ray.get_runtime_context().gcs_address}
    )
    del settings[cluster.WORKERS]
    settings |= {"RAY_AUTH_MODE": "token", "HOME": cluster._scratch_home().name}  # its token
    subprocess.run([sys.executable, __file__, folder, "join"], env=settings, check=True)
    assert np.allclose(pd.read_parquet(folder / "joined.parquet").corrupt, alone[1].corrupt)


joined() if "join" in sys.argv else main()
