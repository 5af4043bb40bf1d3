"""Runs that are killed, damaged, short of disk or memory, offline, or spread over workers."""

import errno
import os
import random
import signal
import socket
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import judgelab as jl
from judgelab.cli import main
from judgelab.corpus.sets import SETS
from judgelab.engine import replay
from judgelab.study.runner import reproduce
from judgelab.sweep.store import read_table, write_table

KILLED = """
import os, signal, judgelab as jl
from judgelab.sweep import store as shards

write, written = shards.pq.write_table, []

def dying(table, path, **options):
    written.append(write(table, path, **options))
    if len(written) == 3:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

shards.pq.write_table = dying
jl.trace(jl.load_judge("tiny", device="cpu"), jl.load_pairs().sample(15, 5), min_gap=0)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
def test_a_run_killed_in_a_write_repeats_only_its_unfinished_documents(tmp_path, monkeypatch):
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
    judge, pairs = jl.load_judge("tiny", device="cpu"), jl.load_pairs().sample(15, 5)
    resumed = jl.trace(judge, pairs, min_gap=0)
    unfinished = sum(map(len, list(pairs.by_document().values())[2:]))
    assert 0 < resumed.attrs["sources"]["computed here"] == unfinished < len(pairs)
    monkeypatch.setenv("JUDGELAB_CACHE", str(tmp_path / "unbroken"))
    unbroken = jl.trace(judge, pairs, min_gap=0)
    pd.testing.assert_frame_equal(
        *(t.drop(columns="effect") for t in (resumed, unbroken)), atol=1e-5
    )


def test_a_shard_with_one_wrong_bit_is_never_read_as_other_numbers(tmp_path):
    rng, path = random.Random(0), tmp_path / "shard.parquet"
    table = pd.DataFrame({"key": ["a", "b"] * 20, "value": [rng.random() for _ in range(40)]})
    write_table(table, path)
    whole, refused = path.read_bytes(), 0
    for place in rng.sample(range(len(whole)), 400):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        with warnings.catch_warnings(action="ignore"):
            try:
                found = read_table(path)
            except jl.JudgelabError:  # the bit was in the format's number
                found = None
        refused += found is None
        assert found is None or found.equals(table), place
    assert refused > 100


def test_a_full_disk_is_one_line_wherever_it_is_met(monkeypatch, capsys, tmp_path):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("papermill.execute_notebook", full)
    assert main(["reproduce", "--profile=smoke", "--nb=16", f"--out={tmp_path}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "the disk is full" in line
    monkeypatch.setattr("huggingface_hub.snapshot_download", full)
    assert main(["fetch"]) == 1 and "The disk is full" in capsys.readouterr().out


def test_batches_shrink_until_they_fit_and_change_nothing(judge, pairs, tmp_path, monkeypatch):
    expected, run, sizes = jl.trace(judge, pairs, "window", min_gap=0), replay.run_batch, []

    def short_of_memory(steps, tree, jobs, part, room):
        sizes.append(len(jobs) * len(jobs[0].variants[part]) * jobs[0].tail)
        if sizes[-1] > room:
            raise torch.OutOfMemoryError
        return run(steps, tree, jobs, part)

    monkeypatch.setenv("JUDGELAB_CACHE", str(tmp_path / "halved"))
    monkeypatch.setattr("judgelab.engine.batches.SMALLEST", 1)
    monkeypatch.setattr(replay, "run_batch", lambda *a: short_of_memory(*a, room=40))
    found = jl.trace(judge, pairs, "window", min_gap=0)
    assert max(sizes) > 40
    pd.testing.assert_series_equal(found.patched, expected.patched, atol=1e-5)
    monkeypatch.setattr(replay, "run_batch", lambda *a: short_of_memory(*a, room=0))
    with pytest.raises(jl.JudgelabError, match="too little memory for knockout-last"):
        jl.knockout(judge, pairs, min_gap=0)


@pytest.mark.parametrize("method", [jl.edge_scores, jl.activations, jl.rounding_noise])
def test_methods_that_are_no_sweep_give_the_remedy_too(judge, pairs, method, monkeypatch):
    def short_of_memory(*_):
        raise torch.OutOfMemoryError

    if method is jl.activations:
        judge, pairs = jl.load_judge("tiny").as_grader(), jl.cue_pairs(jl.load_answers()[:1])
    monkeypatch.setattr("judgelab.engine.network.Network.embed", short_of_memory)
    with pytest.raises(jl.JudgelabError, match="too little memory"):
        method(judge, pairs)


def test_rounding_is_measured_against_float32_and_shown(pairs, monkeypatch):
    monkeypatch.setattr("judgelab.engine.products.SLICE", 24)
    half, same = (jl.load_judge("tiny", device="cpu", dtype="bfloat16") for _ in range(2))
    same.model.float()
    rough, exact = (jl.score(judge, pairs[0]) for judge in (half, same))
    noise = jl.rounding_noise(half, pairs[0])
    assert noise.rating[0] == pytest.approx(abs(rough.corrupt - exact.corrupt)[0], abs=1e-5)
    assert noise.rating[0] > 1e-4 and jl.rounding_noise(same, pairs).patch.max() == 0
    edit = jl.Intervention(jl.Site(0, "mlp", -1), "replace", torch.ones(half.width))
    assert jl.rounding_noise(half.with_edits(edit), pairs[0]).rating[0] < 0.1
    assert "In bfloat16, rounding moved" in repr(study := jl.Study("smoke", half))
    monkeypatch.setattr("judgelab.study.study.rounding_noise", None)  # it is measured once
    assert "In bfloat16, rounding moved" in study._repr_html_()
    assert "rounding" not in repr(jl.Study("smoke", same))


def test_fetch_stages_all_of_a_profile_and_goes_on_after_a_gated_model(
    tmp_path, monkeypatch, capsys
):
    models, sets = [], []

    def download(name, allow_patterns, **_):
        if "gemma" in name:
            raise jl.JudgelabError(f"{name} is gated.")
        models.append((name, allow_patterns[-1]))
        (folder := tmp_path / name).mkdir(parents=True, exist_ok=True)
        if "Themis" not in name or "bin" in allow_patterns[-1]:
            (folder / allow_patterns[-1].replace("*", "1")).touch()
        return folder

    def load_dataset(name, *_, **__):
        sets.append(name)
        return SimpleNamespace(
            take=lambda _: [{"id": "1", "article": "a " * 50, "highlights": "b"}]
        )

    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    assert main(["fetch", "--pairs", "xsumm"]) == 1 and not models
    assert "No set 'xsumm'" in capsys.readouterr().err
    assert main(["fetch", "--profile", "paper", "--pairs", "XSum"]) == 1
    assert "Not fetched: google/gemma-3-12b-it, google/gemma-3-27b-it" in capsys.readouterr().err
    assert len(dict(models)) == 9 and "meta-llama/Meta-Llama-3-8B" in dict(models)
    assert [name for name, kind in models if "bin" in kind] == ["PKU-ONELab/Themis"]
    assert len(sets) == 14 and "EdinburghNLP/xsum" in sets

    monkeypatch.setattr("datasets.load_dataset", None)
    assert SETS["cnndm"].load(None)[0].id == "1"
    with pytest.raises(jl.JudgelabError, match="Cannot read abisee/cnn_dailymail from the hub"):
        replace(SETS["cnndm"], limit=5).load(None)


def test_workers_reach_the_notebooks_and_a_wrong_number_is_refused(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    seen = []
    monkeypatch.setattr("judgelab.study.runner.run_notebooks", lambda *a: seen.append(a[3:5]) or [])
    reproduce("16", out=tmp_path, workers=3, ray="127.0.0.1:1")
    ((settings, jobs),) = seen
    assert (settings["JUDGELAB_WORKERS"], settings["JUDGELAB_RAY"], jobs) == ("3", "127.0.0.1:1", 1)
    monkeypatch.setenv("JUDGELAB_WORKERS", "2")
    reproduce("16", out=tmp_path)
    assert seen[1][1] == 1
    with pytest.raises(jl.JudgelabError, match="1 or more, not 0"):
        reproduce("16", out=tmp_path, workers=0)


def test_an_address_with_no_cluster_is_refused_before_ray_tries_it(monkeypatch, pairs):
    monkeypatch.setattr(pytest.importorskip("ray"), "init", None)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address in f"127.0.0.1:{deaf.getsockname()[1]}", "127.0.0.1:port":
            monkeypatch.setenv("JUDGELAB_RAY", address)
            with pytest.raises(jl.JudgelabError, match=f"Cannot join a Ray cluster at {address}"):
                jl.score(jl.load_judge("tiny"), pairs)


@pytest.mark.notebooks
def test_two_workers_equal_one_process_also_when_one_is_killed(tmp_path):
    """In a process of its own, since Ray reads its settings when it is imported."""
    pytest.importorskip("ray")
    script = Path(__file__).with_name("on_workers.py")
    settings = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, script, tmp_path], env=settings, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-4000:]
