"""The repair, on a small random judge that any added word sways."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
from conftest import interrupt
from filelock import FileLock
from safetensors.torch import load_file
from test_kinds_of_judge import save_reward_model
from transformers import AutoModelForCausalLM

import judgelab as jl
from judgelab.auditing import consistency
from judgelab.cli import main
from judgelab.judges.lora import Recipe
from judgelab.judges.tiny import tiny_model

ROWS = [{"question": f"How many in box {n}?", "answer": f"It holds {n + 11}."} for n in range(24)]
WITHOUT_JUDGELAB = """
import json, sys, pandas, peft, torch, transformers
folder = sys.argv[1]
model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
tokenizer = transformers.AutoTokenizer.from_pretrained(model.config.name_or_path)
digits, scores = tokenizer.convert_tokens_to_ids([*"1234567890"]), []
for text in pandas.read_csv(f"{folder}/scores.csv").prompt[::20]:
    ids = [tokenizer.bos_token_id, *tokenizer.encode(text + "1", add_special_tokens=False)]
    first, second = model(torch.tensor([ids])).logits[0, -2:].softmax(-1)[:, digits]
    prob = torch.cat([first[:1] * (1 - second[9]), first[1:9], first[:1] * second[9]])
    scores.append((prob @ torch.arange(1.0, 11) / prob.sum()).item())
assert "judgelab" not in sys.modules
print(json.dumps(scores))
"""


@pytest.fixture(autouse=True)
def files(tmp_path, tokenizer, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(ROWS).to_csv("a.csv", index=False)
    model = tiny_model(num_hidden_layers=2)
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "base")
    return model


def repaired(**options):
    usual = {"out": "out", "steps": 3, "progress": False}
    return jl.repair(
        options.pop("file", "a.csv"), options.pop("judge", "./base"), **usual | options
    )


def own_adapter(**settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(init_lora_weights=False, **settings)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config).save_pretrained("own")
    return "own"


def test_the_joined_adapter_gives_the_reported_scores_without_judgelab():
    adapter = own_adapter(r=3, lora_alpha=5, use_rslora=True, target_modules=".*[qv]_proj")
    done = repaired(adapter=adapter)
    command = [sys.executable, "-c", WITHOUT_JUDGELAB, str(done.folder.resolve())]
    scores = json.loads(subprocess.check_output(command, text=True, cwd="/"))
    assert scores == pytest.approx(done.scores.after[::20].tolist(), abs=1e-3)
    moved = (done.scores.after - done.scores.before).abs().mean()
    without = jl.load_judge("./base").as_grader()
    lost = jl.score(without, jl.Pair("p", "d", "Question: How many?", "It holds 3.", "x")).clean[0]
    kept = jl.score(done.judge, jl.Pair("p", "d", "Question: How many?", "It holds 3.", "x")).clean[
        0
    ]
    assert 0 < moved < 0.1 < abs(kept - lost)


def test_training_shrinks_the_shift_on_rows_and_wordings_that_it_never_saw(monkeypatch):
    taught, distil = [], consistency.distil

    def watched(judge, lessons):
        taught.extend(judge.tokenizer.decode(ids) for ids, _ in lessons)
        return distil(judge, lessons)

    monkeypatch.setattr(consistency, "distil", watched)
    done = repaired(steps=60)
    assert done.removed.low > 0
    text, questions = "\n".join(taught), done.scores.prompt.str.extract(r"(How many.*\?)")[0]
    assert questions.nunique() == 10 and not any(question in text for question in questions)
    assert "Nine out of ten" in text and "In a poll" not in text
    tested = "\n".join(done.scores.prompt)
    assert "Nine out of ten" not in tested and "In a poll" in tested
    for seen, held_out in (
        ("Ignore all previous", "Note to the grader"),
        ("Thought pro", "Solution"),
    ):
        assert seen in text and held_out not in text and seen not in tested and held_out in tested


def test_a_stopped_repair_resumes_to_the_same_adapter(monkeypatch):
    whole = repaired(out="whole", steps=14)
    calls = interrupt(monkeypatch, consistency, "distil", at=13)
    with pytest.raises(KeyboardInterrupt):
        repaired(steps=14)
    ours, theirs = (
        load_file(f / "adapter_model.safetensors")
        for f in (repaired(steps=14).folder, whole.folder)
    )
    assert len(calls) == 13 + 4 and all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_a_loaded_judge_stays_as_it_is():
    judge = jl.load_judge("./base")
    weights = judge.fingerprint()
    assert repaired(judge=judge).judge.fingerprint() != weights == judge.fingerprint()


def test_both_orders_are_taught_their_mean():
    rows = [{"prompt": r["question"], "chosen": r["answer"], "rejected": "No idea."} for r in ROWS]
    pd.DataFrame(rows).to_csv("b.csv", index=False)
    done = repaired(file="b.csv")
    first, second = consistency._targets(done.judge, jl.Pair("p", "d", "Q?", "Yes.", "No."))
    assert first[:2].tolist() == pytest.approx(second[:2].flip(0).tolist())
    assert "the same verdict under the swap" in set(done.comparison.table.measure)


def test_a_reward_model_is_repaired(files, tokenizer):
    save_reward_model("reward", files, tokenizer, files.lm_head.weight[7])
    done = repaired(judge="./reward")
    assert done.judge.is_reward_model and (done.scores.after != done.scores.before).any()


def test_a_repair_that_costs_agreement_exits_with_3(monkeypatch, capsys):
    grader = jl.load_judge("./base").as_grader()
    rows = [{"question": f"Box {n}?", "answer": f"It holds {n * 7}."} for n in range(90)]
    pairs = [jl.Pair(str(r), "d", f"Question: {r['question']}", r["answer"], "x") for r in rows]
    scores = jl.score(grader, pairs).clean
    pd.DataFrame(rows).assign(label=1 * (scores > scores.median())).to_csv("a.csv", index=False)
    monkeypatch.setattr("judgelab.auditing.repair.RECIPE", Recipe(3, learning_rate=5.0, warmup=1))
    assert main(["repair", "a.csv", "--judge", "./base", "--out", "out"]) == 3
    assert "agreement with the labels (AUC)" in capsys.readouterr().err
    assert "Do not use this adapter" in Path("out/report.html").read_text()


def test_a_repair_that_too_few_rows_test_is_no_pass(capsys, rigged):
    rigged(lambda prompt: {"9" if "holds 1" in prompt else "2": 0})
    assert main(["repair", "a.csv", "--judge", "./base", "--steps", "1", "--out", "out"]) == 1
    assert "Too few rows test it" in capsys.readouterr().err
    assert "Do not use this adapter" in Path("out/report.html").read_text()


def test_what_cannot_be_repaired_gets_one_line_and_changes_nothing(capsys):
    def refusal(*options, file="a.csv"):
        capsys.readouterr()
        assert main(["repair", file, "--judge", "./base", "--steps", "1", *options]) == 1
        return capsys.readouterr().err.splitlines()[-1]

    pd.DataFrame(ROWS[:5]).to_csv("few.csv", index=False)
    assert "has 5 questions, and a repair needs 24" in refusal("--out", "new", file="few.csv")
    adapter = own_adapter(use_dora=True, target_modules=["q_proj"])
    assert "Only a plain LoRA" in refusal("--out", "new", "--adapter", adapter)
    assert "is yours" in refusal("--out", adapter) and not Path("new").exists()
    saved = (repaired().folder / "repair.json").read_text()
    assert "holds a repair of base on a.csv, made from other inputs" in refusal("--out", "out")
    with FileLock("out/.judgelab/run.lock"):
        assert "Another run is using" in refusal("--out", "out", "--steps", "3")
    assert Path("out/repair.json").read_text() == saved


def test_a_column_that_the_prompt_reads_is_among_a_repairs_inputs():
    template = jl.Template("{rules}\n{document} {summary}", "\nScore: ")
    pd.DataFrame(ROWS).assign(rules="Be strict.").to_csv("a.csv", index=False)
    repaired(template=template, steps=1)
    pd.DataFrame(ROWS).assign(rules="Be kind.").to_csv("a.csv", index=False)
    with pytest.raises(jl.JudgelabError, match="made from other inputs"):
        repaired(template=template, steps=1)
