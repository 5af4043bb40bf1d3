"""Judges of 8 and 4 bits."""

from dataclasses import replace

import peft
import pytest
import torch

import judgelab as jl
from judgelab.judges.fingerprint import _checksums
from judgelab.judges.readout import expected_rating

pytest.importorskip("bitsandbytes")
TOLERANCE = {"int8": 0.1, "nf4": 1e-3}
"""In rating points. The rounding of int8 depends on which tokens share a batch."""


@pytest.fixture(scope="module", params=list(TOLERANCE))
def quantised(request):
    return jl.load_judge("pocket", dtype=request.param, device="cpu")


def plain(judge, ids):
    logits = judge.model(torch.tensor([ids], device=judge.model.device)).logits[
        0, -1, judge.rating_ids
    ]
    return expected_rating(logits.float(), judge.ratings).item()


def test_replay_equals_the_models_own_forward_pass(quantised, pocket, pairs):
    clean, corrupt = quantised.encode(pairs[0])
    (row,) = jl.trace(quantised, pairs[0], layers=[22], components="mlp", min_gap=0).itertuples()
    mlp, seen = quantised.model.model.layers[22].mlp, []
    with mlp.register_forward_hook(lambda _, __, out: seen.append(out[0, -1].clone())):
        expected = [plain(quantised, clean), plain(quantised, corrupt)]

    def patch(_, __, out):
        out[0, -1] = seen[0]

    with mlp.register_forward_hook(patch):
        expected.append(plain(quantised, corrupt))
    found = [row.clean, row.corrupt, row.patched]
    assert found == pytest.approx(expected, abs=TOLERANCE[quantised.quantised])
    assert quantised.fingerprint() != pocket.fingerprint()


@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_a_study_names_the_quantisation_and_refuses_what_cannot_work(dtype, pairs):
    study = jl.Study("smoke", pairs=pairs, dtype=dtype)
    assert f"In {dtype}, rounding moved" in repr(study)
    assert list(study.not_run("", "BS1").table.judge) == [f"tiny in {dtype}"]
    assert jl.knockout(study.judge, pairs[0], "all", top=1, min_gap=0).estimate.notna().all()
    for work, message in [
        (lambda: jl.edge_scores(study.judge, pairs), "are packed"),
        (study.judge.hooked, "TransformerLens cannot take"),
        (lambda: jl.load_judge("tiny-gpt2", dtype=dtype), "takes models of type"),
    ]:
        with pytest.raises(jl.JudgelabError, match=message):
            work()
    study.unload()
    assert study.judge.model.device.type == "meta"


@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_an_adapter_on_packed_weights_gives_pefts_numbers(dtype, tmp_path, pairs):
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules=["q_proj", "up_proj", "lm_head"], lora_alpha=16)
    lora = peft.get_peft_model(jl.load_judge("tiny").model, settings)
    for weight in (weight for name, weight in lora.named_parameters() if "lora_B" in name):
        weight.data.normal_(0, 0.3)
    lora.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    bare, tuned, half = (
        jl.load_judge("tiny", adapter=tmp_path / "lora", dtype=dtype, strength=s)
        for s in (0, 1, 0.5)
    )
    theirs = jl.load_judge("tiny", dtype=dtype)
    theirs = replace(theirs, model=peft.PeftModel.from_pretrained(theirs.model, tmp_path / "lora"))
    expected = plain(theirs, tuned.encode(pairs[0])[0])
    ours, without = (jl.score(judge, pairs[0]).clean[0] for judge in (tuned, bare))
    assert ours == pytest.approx(expected, abs=TOLERANCE[dtype]) and abs(ours - without) > 0.2
    assert len({judge.fingerprint() for judge in (bare, tuned, half)}) == 3


def test_the_checksums_of_packed_weights_are_small():
    packed = torch.randint(256, (2**22, 1), dtype=torch.uint8)
    sums = _checksums(packed)
    packed[12345] += 1
    assert sums.nbytes < packed.nbytes / 100 and not sums.equal(_checksums(packed))
