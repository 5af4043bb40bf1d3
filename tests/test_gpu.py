"""What only a CUDA device can show."""

import os
import re
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import torch
from conftest import FAMILIES

import judgelab as jl
from judgelab.engine.replay import Replay
from judgelab.judges.cards import is_spread, work_on
from judgelab.judges.interventions import Intervention, Site
from judgelab.judges.tiny import tiny_model
from judgelab.judges.token_pair import readout_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
every_family = pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])


def sweeps(judge, pairs, **options):
    tables = [jl.trace(judge, pairs, at, min_gap=0, **options) for at in ("last", "window")]
    tables += [jl.knockout(judge, pairs, at, min_gap=0, **options) for at in ("last", "all")]
    return pd.concat(tables)[["clean", "corrupt", "patched"]]


@every_family
def test_each_dtype_gives_the_numbers_of_the_cpu_within_its_rounding(make_judge, family, pairs):
    expected = sweeps(make_judge(family), pairs)
    for dtype, limit in (torch.float32, 1e-4), (torch.float16, 0.02), (torch.bfloat16, 0.15):
        judge = make_judge(family)
        judge.model.to("cuda", dtype)
        assert (sweeps(judge, pairs) - expected).abs().mean().max() < limit, dtype
        noise = jl.rounding_noise(judge, pairs)[["rating", "gap", "patch"]].mean()
        assert noise.max() < limit and (noise.min() > 0) == (dtype != torch.float32)


@every_family
def test_replay_equals_hooks(make_judge, family, pairs):
    judge = make_judge(family)
    judge.model.cuda()
    fast, plain = (sweeps(judge, pairs[0], engine=name) for name in ("replay", "hooks"))
    pd.testing.assert_frame_equal(fast, plain, atol=1e-4, rtol=0)


def test_the_host_waits_for_the_gpu_no_more_often_with_more_layers(judge, pairs):
    def waits(layers):
        deep = replace(judge, model=tiny_model(num_hidden_layers=layers).to("cuda", torch.float16))
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                jl.trace(deep, pairs, "window", min_gap=0)
                jl.knockout(deep, pairs, min_gap=0)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in seen)

    assert 0 < waits(2) == waits(6)


@pytest.fixture
def little_memory():
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**28
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_batch_that_does_not_fit_is_halved(judge, little_memory):
    judge = replace(judge, model=tiny_model(num_hidden_layers=3, intermediate_size=2**14).cuda())
    ids, variants = list(range(5, 205)), []
    for n in range(100):
        variants.append([Intervention(Site(0, "mlp", 100), "add", n / 100)])
    greedy, modest = Replay(judge, 2**34), Replay(judge)
    assert modest.budget.size < 2**28
    expected = modest.shifts(ids, variants, readout_of(judge, None))
    torch.testing.assert_close(
        greedy.shifts(ids, variants, readout_of(judge, None)), expected, atol=1e-3, rtol=0
    )
    assert greedy.budget.size < 2**30


def test_a_model_that_fits_in_16_bits_alone_is_told_so(tmp_path, little_memory):
    from transformers import LlamaConfig

    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 1}
    LlamaConfig(**shape).save_pretrained(tmp_path)
    with pytest.raises(jl.JudgelabError, match=r"does not fit.*GB free\. Use dtype='float16'"):
        jl.load_judge(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_change_of_weights_changes_the_fingerprint(judge, dtype):
    weight = judge.model.to("cuda", dtype).model.layers[1].mlp.up_proj.weight
    seen = [judge.fingerprint(), judge.fingerprint()]
    for change in (
        lambda: weight[3, 3].add_(0.01),
        weight.neg_,
        lambda: weight.copy_(weight.flip(0)),
    ):
        change()
        seen.append(judge.fingerprint())
    assert len(set(seen)) == 4


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_circuits_are_those_of_the_cpu(make_judge, family, pairs):
    cpu, gpu = make_judge(family), make_judge(family)
    gpu.model.cuda()
    circuit = jl.find_circuit(jl.edge_scores(cpu, pairs, min_gap=0), 50)
    for method, column in (
        (partial(jl.edge_scores, top=20), "score"),
        (partial(jl.faithfulness, circuits=circuit), "patched"),
    ):
        ours, expected = (method(judge, pairs, min_gap=0)[column] for judge in (gpu, cpu))
        pd.testing.assert_series_equal(ours, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "engine"), [("llama", "replay"), ("llama", "hooks"), ("gpt2", "replay")]
)
def test_a_model_on_two_devices_gives_the_same(make_judge, family, engine, pairs):
    """The host stands in for a second card."""
    expected, judge = sweeps(make_judge(family), pairs[0]), make_judge(family)
    work_on(judge.model, torch.device("cuda", 0))
    assert is_spread(judge.model)
    found = sweeps(judge, pairs[0], engine=engine)
    pd.testing.assert_frame_equal(found, expected, atol=1e-4, rtol=0)


def test_a_judge_that_is_set_aside_leaves_its_memory(judge):
    judge.model.cuda()
    fingerprint, held = judge.fingerprint(), torch.cuda.memory_allocated()
    with judge.set_aside():
        assert torch.cuda.memory_allocated() <= held - 4 * judge.model.num_parameters()
    assert judge.fingerprint() == fingerprint


@pytest.mark.parametrize("large", [0, 10**12])
def test_random_weights_are_seeded_and_leave_the_users_generator_alone(judge, monkeypatch, large):
    monkeypatch.setattr("judgelab.judges.judge.LARGE", large)
    judge.model.cuda()
    torch.cuda.manual_seed(7)
    before = torch.cuda.get_rng_state()
    first = judge.with_random_weights().fingerprint()
    assert torch.equal(torch.cuda.get_rng_state(), before)
    torch.manual_seed(8)
    assert judge.with_random_weights().fingerprint() == first


def test_a_judge_is_tuned(tmp_path):
    tuned = jl.tune("tiny", jl.load_pairs().sample(48, 24), out=tmp_path, steps=3)
    assert tuned.model.device.type == "cuda"
    assert tuned.fingerprint() != jl.load_judge("tiny").fingerprint()


@pytest.mark.notebooks
@pytest.mark.parametrize(
    "some", ["0,1,2,3,16", "4,5,6", "7,8", "9,10", "11,12,13,14", "15,17,18,20", "19"]
)
def test_every_notebook_gives_the_cpus_tables(tmp_path, some):
    """Both run in float32. Ratings and probabilities agree within 1e-3 + 0.1%.

    A repair trains in bfloat16, so its judge is not quite the same.
    """
    runs = []
    for device, hidden in ("gpu", {}), ("cpu", {"CUDA_VISIBLE_DEVICES": ""}):
        out = tmp_path / device
        command = [sys.executable, "-m", "judgelab", "reproduce", "--profile=smoke", f"--out={out}"]
        command += [f"--nb={some}"]
        settings = os.environ | hidden | {"JUDGELAB_CACHE": str(out / "store")}
        runs.append(subprocess.Popen(command, env=settings))
    assert [run.wait() for run in runs] == [0, 0]
    gpu, cpu = (sorted((tmp_path / device).glob("store/**/*.parquet")) for device in ("gpu", "cpu"))
    assert not {path.parent.name for path in gpu} & {path.parent.name for path in cpu}

    def stored(paths):
        """A sweep's name depends on the device, so rows are matched by pair and site."""
        parts = [pd.read_parquet(p).assign(method=p.parent.name.rsplit("-", 1)[0]) for p in paths]
        # A random judge's best strength is a near tie, and a cached table's key holds the device.
        parts = [
            p for p in parts if not re.match("activations|steer|cached", "".join(p.method[:1]))
        ]
        table = pd.concat(
            part.assign(rows=part.groupby("key").key.transform("size")) for part in parts
        )
        site = ["method", "key", "rows", "side", "layer", "component", "anchor", "offset", "token"]
        site = [column for column in [*site, "head", "group", "pair_id"] if column in table]
        # Several sweeps may share a site, so each column is put in its own order there.
        columns = {c: table.sort_values([*site, c])[c].to_numpy() for c in sorted(table)}
        return pd.DataFrame(columns)

    found, expected, limit = stored(gpu), stored(cpu), 1e-3
    if some == "19":  # which rating is the likeliest may be a near tie
        found, expected = (table.filter(like="_expected") for table in (found, expected))
        limit = 0.05
    assert found.size
    pd.testing.assert_frame_equal(found, expected, atol=limit, rtol=1e-3)
