"""The judge is the one that the user named: its adapter, its head, its chat format, its device."""

import copy
import json
import os
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaConfig

import judgelab as jl
from judgelab.judges.tiny import tiny_model
from judgelab.paths import DATA
from judgelab.sweep.rationales import with_rationales

RANDOM = {"init_lora_weights": False, "task_type": "CAUSAL_LM"}


@pytest.fixture
def base(tmp_path, tokenizer):
    model = tiny_model(num_hidden_layers=2, tie_word_embeddings=True, vocab_size=len(tokenizer))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def adapted(base, settings, tokenizer=None):
    """Saves an adapter beside its base, and gives the model as PEFT runs it."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base)
    if tokenizer:
        model.resize_token_embeddings(len(tokenizer))
        tokenizer.save_pretrained(base.parent / "lora")
    tuned = peft.get_peft_model(model, settings)
    for name, parameter in tuned.named_parameters():
        if "modules_to_save" in name or "trainable_tokens" in name:
            parameter.data += torch.randn_like(parameter) / 10
    tuned.save_pretrained(base.parent / "lora")
    return tuned.eval()


def assert_equals_peft(judge, tuned, pair):
    logits = tuned(torch.tensor([judge.encode(pair)[0]])).logits[0, -1, judge.rating_ids]
    expected = float(logits.detach().softmax(-1) @ torch.arange(1.0, 6))
    for engine in ("replay", "hooks"):
        assert jl.score(judge, pair, engine=engine).clean[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head", "q_proj"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [18, 19, 20]},
        {"target_modules": ["up_proj"], "use_dora": True},
    ],
    ids=str,
)
def test_an_adapter_on_tied_weights_equals_peft(base, pairs, settings):
    tuned = adapted(base, peft.LoraConfig(**settings, **RANDOM))
    assert_equals_peft(jl.load_judge(base, adapter=base.parent / "lora"), tuned, pairs[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapters_own_tokenizer_and_tokens_are_used(base, tokenizer, pairs):
    own = copy.deepcopy(tokenizer)
    own.add_special_tokens({"additional_special_tokens": ["<grade>"]})
    own.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}<grade>"
    tuned = adapted(base, peft.LoraConfig(target_modules=["q_proj"], **RANDOM), own)
    judge = jl.load_judge(base, adapter=base.parent / "lora")
    assert len(tokenizer) in judge.encode(pairs[0])[0]
    assert_equals_peft(judge, tuned, pairs[0])
    jl.save_pairs(pairs, base.parent / "a.jsonl")
    plan = jl.audit(base.parent / "a.jsonl", base, adapter=base.parent / "lora", dry_run=True)
    assert "<grade>" in plan.audit.prompt


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fault", ["renamed", "partial", "more tokens", "prompt", "classifier"])
def test_an_adapter_that_cannot_be_followed_gets_one_line(base, tokenizer, fault):
    lora, settings = base.parent / "lora", peft.LoraConfig(target_modules=["q_proj"], **RANDOM)
    if fault == "prompt":
        settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    adapted(base, settings)
    weights = load_file(file := lora / "adapter_model.safetensors")
    if fault == "renamed":
        save_file({k.replace("layers", "blocks"): v for k, v in weights.items()}, file)
    elif fault == "partial":
        save_file({k: v for k, v in weights.items() if "layers.1" not in k}, file)
    elif fault == "more tokens":
        (own := copy.deepcopy(tokenizer)).add_tokens(["<grade>"])
        own.save_pretrained(lora)
    elif fault == "classifier":
        replace(settings, task_type="SEQ_CLS").save_pretrained(lora)
    with pytest.raises(jl.JudgelabError, match=r"^Cannot put the adapter [^\n]*$"):
        jl.load_judge(base, adapter=lora)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id2label": {"0": "bad", "1": "good"}, "num_labels": 2}, "head"),
        ({"architectures": ["LlamaForCausalLM"]}, "would drop its score.weight"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is quantised"),
    ],
)
def test_a_checkpoint_whose_weights_would_be_lost_is_refused(base, settings, message):
    AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(base)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | settings))
    with pytest.raises(jl.JudgelabError, match=message):
        jl.load_judge(base)


def chatting(judge, before="", after="[judge]"):
    tokenizer = copy.deepcopy(judge.tokenizer)
    tokenizer.chat_template = before + "{% for m in messages %}{{ m.content }}{% endfor %}" + after
    return replace(judge, tokenizer=tokenizer).with_template("chat")


def test_a_chat_format_gets_a_fixed_date(judge, pairs):
    dated = chatting(judge, "{{ strftime_now('%d %b %Y') }}")
    assert dated.prompts(pairs[0])[0].text.startswith("26 Jul 2024Below")


def test_a_rating_is_never_read_inside_a_thought(judge, pairs, monkeypatch):
    pair = replace(pairs[0], summary="<think> is text here.")
    assert chatting(judge).prompts(pair)[0].text.endswith("here.[judge]Rating: ")
    forced = chatting(judge, after="[judge]<think>").prompts(pair)[0].text
    assert forced.endswith("<think>\n</think>\n\nRating: ")

    def rationale(reply):
        tokens = torch.tensor([judge.tokenizer.encode(reply)])
        monkeypatch.setattr(judge.model, "generate", lambda ids, **_: torch.cat([ids, tokens], 1))
        (reasoned,), _ = with_rationales(chatting(judge), [pair], len(reply))
        return chatting(judge).prompts(reasoned)[0].text.partition("[judge]")[2]

    assert rationale("<think>Rating: 2?</think>Rating: 4") == "<think>Rating: 2?</think>Rating: "
    assert rationale("<think>Rating: 2, or").endswith("2, or\n\n</think>\n\nRating: ")


def test_gradients_of_a_sure_judge_survive_float16(judge, pairs):
    ids = torch.tensor([judge.encode(pairs[0])[0]])
    normed = judge.model(ids, output_hidden_states=True).hidden_states[-1][0, -1]
    judge.model.lm_head.weight[judge.rating_ids[-1]] += 24 * normed / normed.square().sum()
    half = replace(judge, model=copy.deepcopy(judge.model).half())
    wide, narrow = (jl.edge_scores(j, pairs[0], top=10**6, min_gap=0) for j in (judge, half))
    both = wide.merge(narrow, "left", ["sender", "receiver", "source", "target", "kind"]).fillna(0)
    assert 0 < both.score_x.abs().max() < 1e-7
    assert np.linalg.norm(both.score_x - both.score_y) < 0.1 * np.linalg.norm(both.score_x)
    for engine in ("replay", "hooks"):
        wide, narrow = (
            jl.knockout(j, pairs[0], "all", top=0, min_gap=0, engine=engine).eval(
                "patched - corrupt"
            )
            for j in (judge, half)
        )
        assert np.linalg.norm(wide - narrow) < 0.1 * np.linalg.norm(wide)


def test_attention_survives_products_that_overflow_float16(judge, pairs):
    for name in ("q_proj", "k_proj"):
        getattr(judge.model.model.layers[0].self_attn, name).weight *= 300
    judge.model.half()
    sums = jl.attention(judge, pairs[0]).groupby(["side", "layer", "head"]).weight.sum(skipna=False)
    assert np.allclose(sums, 1, atol=1e-3)
    judge.model.model.layers[0].mlp.up_proj.weight.fill_(6e4)
    for method in (jl.attention, jl.score, jl.trace, jl.edge_scores):
        with pytest.raises(jl.JudgelabError, match=r"overflow\. Use the dtype"):
            method(judge, pairs[0])


def test_a_judge_whose_buffers_changed_is_not_served_old_results(judge, pairs):
    before, frequencies = jl.score(judge, pairs), judge.model.model.rotary_emb.inv_freq
    frequencies *= 2
    after = jl.score(judge, pairs)
    assert after.attrs["sources"] == {"computed here": 4} and not after.clean.equals(before.clean)
    frequencies /= 2
    assert jl.score(judge, pairs).attrs["sources"] == {"read from the result store": 4}


@pytest.mark.skipif(torch.cuda.is_available() or os.name == "nt", reason="it fakes an idle GPU")
def test_a_gpu_that_torch_cannot_use_is_named_and_stops_a_large_judge(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.warns(UserWarning, match="a GPU that PyTorch cannot use: torch"):
        assert "float32 on cpu" in repr(jl.load_judge("tiny"))
    LlamaConfig(num_hidden_layers=16).save_pretrained(tmp_path / "large")
    with pytest.raises(jl.JudgelabError, match=r"cannot use: .* 4B parameters"):
        jl.load_judge(tmp_path / "large")
    with pytest.raises(jl.JudgelabError, match=r"^(?!.*cannot use)"):  # it has no weights
        jl.load_judge(tmp_path / "large", device="cpu")


def test_profiles_and_studies_take_a_dtype(tmp_path):
    smoke = (DATA / "profiles/smoke.toml").read_text(encoding="utf-8")
    (tmp_path / "a.toml").write_text(f'dtype = "bfloat16"\ndevice = "cpu"\n{smoke}')
    for kind in (jl.Study, jl.TaskStudy, jl.BiasStudy):
        assert kind(tmp_path / "a.toml").judge.model.dtype == torch.bfloat16
        assert kind(tmp_path / "a.toml", dtype="float64").judge.model.dtype == torch.float64
    other = jl.Study(tmp_path / "a.toml").of_base()
    assert other.judge.model.dtype == torch.bfloat16
