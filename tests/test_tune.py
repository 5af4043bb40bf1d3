"""Tuning, on a small random model."""

import json
from pathlib import Path

import pandas as pd
import peft
import psutil
import pytest
import torch
from conftest import family_model, interrupt
from safetensors.torch import load_file
from test_kinds_of_judge import save_reward_model

import judgelab as jl
from judgelab.cli import main
from judgelab.judges.packs import Pack
from judgelab.judges.tiny import tiny_model

GOOD, BAD = "It is open on Monday", "It was shut at night"
ROWS = [{"shop": f"Shop {n} of {n % 7}.", "summary": GOOD, "corrupted": BAD} for n in range(24)]
PAIRS = [jl.Pair(str(n), str(n), row["shop"], GOOD, BAD) for n, row in enumerate(ROWS)]
FAST = {"steps": 30, "learning_rate": 0.01, "progress": False}


@pytest.fixture(autouse=True)
def base(tmp_path, tokenizer, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_model(num_hidden_layers=3)
    for part in model, tokenizer:
        part.save_pretrained("base")
    return model


def record(folder="out"):
    return json.loads(Path(folder, "tuning.json").read_text())


def names_in(folder="out"):
    return list(load_file(f"{folder}/adapter_model.safetensors"))


def test_the_command_teaches_either_order_and_peft_alone_gives_its_scores(tokenizer, capsys):
    Path("t.toml").write_text('prompt = "{shop} {summary}"\ncue = "\\n"')
    for good, bad in ("summary", "corrupted"), ("corrupted", "summary"):
        pd.DataFrame(ROWS).to_csv("a.csv", index=False)
        flags = f"--document-column shop --summary-column {good} --corrupted-column {bad}"
        command = f"tune a.csv --judge ./base --template t.toml --out {good} --learning-rate 0.01"
        assert main([*command.split(), "--steps", "30", *flags.split()]) == 0
        assert record(good)["after"]["value"] == 1 and record(good)["held_out"] == 8
    assert record("summary")["before"]["value"] + record("corrupted")["before"]["value"] == 1
    assert "of 8 held-out documents" in capsys.readouterr().out

    model, row = (
        peft.AutoPeftModelForCausalLM.from_pretrained(Path("summary").resolve()),
        pd.read_csv("summary/scores.csv").iloc[0],
    )
    ids = [0, *tokenizer.encode(f"{row.document} {row.summary}\n")]
    prob = (
        model(torch.tensor([ids]))
        .logits[0, -1, tokenizer.convert_tokens_to_ids([*"12345"])]
        .softmax(-1)
    )
    assert (prob @ torch.arange(1.0, 6)).item() == pytest.approx(row.clean_after, abs=1e-4)


def test_no_held_out_document_is_trained_on(tokenizer, monkeypatch):
    seen, run = [], Pack.run
    monkeypatch.setattr(
        Pack, "run", lambda p, m: seen.append([p.ids[0, at] for at in p.paths]) or run(p, m)
    )
    jl.tune("./base", PAIRS, out="out", steps=4, progress=False)
    trained = " ".join(tokenizer.decode(ids) for step in seen for ids in step)
    held = set(pd.read_csv("out/scores.csv").document)
    assert {pair.document for pair in PAIRS if pair.document not in trained} == held


def test_labels_are_taught_as_they_say():
    rows = [
        {"question": f"Shop {n}?", "answer": [GOOD, BAD][n % 2], "severity": 1 + 2 * (n % 2)}
        for n in range(24)
    ]
    pd.DataFrame(rows).to_csv("a.csv", index=False)
    options = {"label_column": "severity", "label_scale": "3,1", "template": "plain"}
    jl.tune("./base", "a.csv", out="out", **options, **FAST)
    rated = pd.read_csv("out/scores.csv").groupby("summary").clean_after
    assert rated.min()[GOOD] > 4 and rated.max()[BAD] < 2 and record()["after"]["value"] == 1


@pytest.mark.parametrize("kind", ["pairwise", "reward"])
def test_preferences_teach_a_pairwise_judge_and_a_reward_model(base, tokenizer, kind):
    rows = [{"prompt": f"Shop {n}?", "chosen": GOOD, "rejected": BAD} for n in range(24)]
    pd.DataFrame(rows).to_csv("a.csv", index=False)
    if kind == "reward":
        save_reward_model("base", base, tokenizer, -base.lm_head.weight[7])
    tuned = jl.tune("./base", "a.csv", out="out", **FAST | {"steps": 60})
    assert (tuned.template.pairwise, tuned.is_reward_model) == (
        kind == "pairwise",
        kind == "reward",
    )
    scores = pd.read_csv("out/scores.csv")
    assert (scores.clean_after - scores.corrupt_after).min() > (
        scores.clean_before - scores.corrupt_before
    ).max()


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_text", "gemma3"])
def test_an_adapter_holds_only_its_layers_and_components(family):
    family_model(family).save_pretrained("base")
    jl.tune("./base", PAIRS, out="out", steps=1, layers=[0, 2], components=["attn"])
    assert {
        name.split(".")[[n.isdigit() for n in name.split(".")].index(True)] for name in names_in()
    } == {"0", "2"}
    assert not any("mlp" in name or "vision" in name for name in names_in())


def test_the_tuned_judge_knows_its_base_and_can_keep_a_part_of_its_adapter():
    judge = jl.load_judge("./base", template="pocket")
    weights = judge.fingerprint()
    tuned = jl.tune(judge, PAIRS, out="out", steps=2, layers=range(2), progress=False)
    assert tuned.template == tuned.base().template == judge.template
    assert judge.fingerprint() == tuned.base().fingerprint() == weights != tuned.fingerprint()
    assert tuned.with_adapter(layers=[2]).fingerprint() == weights
    assert tuned.with_adapter(layers=[0, 1]).fingerprint() == tuned.fingerprint()
    part = dict(tuned.with_adapter(layers=[1], components=["mlp"]).model.named_parameters())
    changed = {n for n, w in judge.model.named_parameters() if not torch.equal(w, part[n])}
    assert changed == {f"model.layers.1.mlp.{kind}_proj.weight" for kind in ("gate", "up", "down")}
    assert jl.Study("smoke", tuned).of_base().judge.fingerprint() == weights


def test_a_stopped_run_resumes_to_the_same_adapter(monkeypatch):
    whole = jl.tune("./base", PAIRS, out="whole", steps=14).fingerprint()
    calls = interrupt(monkeypatch, Pack, "run", at=13)
    with pytest.raises(KeyboardInterrupt):
        jl.tune("./base", PAIRS, out="out", steps=14)
    assert jl.tune("./base", PAIRS, out="out", steps=14).fingerprint() == whole
    assert len(calls) == 13 + 4
    with pytest.raises(jl.JudgelabError, match="made from other inputs"):
        jl.tune("./base", PAIRS, out="out", steps=15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": PAIRS[:19]}, "needs 20 pairs"),
        ({"layers": range(4)}, "layers from 0 to 2"),
        ({"layers": []}, "nothing to train"),
        ({"components": ["heads"]}, "'attn' and 'mlp'"),
        ({"steps": 0}, "1 step or more"),
        ({"dtype": "nf4"}, "whole weights"),
        ({"layer": [1]}, "takes no 'layer'"),
        ({"free": 10**5}, r"needs about .* GB free"),
    ],
)
def test_a_refusal_comes_before_any_training(monkeypatch, options, message):
    memory = psutil.virtual_memory()
    free = options.pop("free", memory.available)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=free))
    with pytest.raises(jl.JudgelabError, match=message):
        jl.tune("./base", **{"pairs": PAIRS, "out": "out"} | options)
    assert not Path("out").exists()
