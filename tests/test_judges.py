"""Prompts, answer tokens, and loading."""

import copy
import http.server
import os
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import judgelab as jl
from judgelab.judges.load import PRESETS
from judgelab.judges.template import load_template
from judgelab.judges.token_pair import counterparts, tokenize

CHAT = "{% for m in messages %}[user] {{ m.content }} [judge] {% endfor %}"


@pytest.mark.parametrize("chat", [None, CHAT, "{{ bos_token }}" + CHAT])
@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_plain_prompt_has_one_bos_and_a_chat_format_its_own(judge, pairs, chat, adds_bos):
    tokenizer = copy.deepcopy(judge.tokenizer)
    tokenizer.chat_template, bos = chat, tokenizer.bos_token_id
    if adds_bos:
        step = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
        tokenizer.backend_tokenizer.post_processor = step
    judge = replace(judge, tokenizer=tokenizer).with_template("chat" if chat else "plain")
    for ids in judge.encode(pairs[0]):
        assert (ids[0] == bos, ids.count(bos)) == ((False, 0) if chat == CHAT else (True, 1))


def test_a_users_text_stays_text(judge):
    pair = jl.Pair("p", "d", "A {summary} <s> {criterion}.", "B {document} <s> {0}.", "C.")
    ids = judge.encode(pair)[0]
    assert ids.count(judge.tokenizer.bos_token_id) == 1
    assert pair.document in judge.tokenizer.decode(ids)
    assert pair.summary in judge.tokenizer.decode(ids)


def test_answer_tokens_are_found_in_context(judge, pairs):
    """As in GPT-2, " 4" is one token here, and the cue's last space belongs to it."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"Ġ{r}" for r in "12345")]
    joined = Tokenizer(
        models.BPE({t: i for i, t in enumerate(tokens)}, [("Ġ", r) for r in "12345"])
    )
    joined.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    spaced = replace(judge, tokenizer=PreTrainedTokenizerFast(tokenizer_object=joined))
    for each, answer, last in ((spaced, "Ġ4", ":"), (judge, "4", "Ġ")):
        name = each.tokenizer.convert_ids_to_tokens
        assert (name(each.rating_ids[3]), name(each.encode(pairs[0])[0][-1])) == (answer, last)


def test_a_long_prompt_is_refused_or_listed_and_never_cut(judge, pairs):
    judge.model.config.max_position_embeddings = 200
    long = replace(pairs[0], id="long", document_id="long", document="word " * 300)
    with pytest.raises(jl.JudgelabError, match=r"'long' needs \d+ tokens .* at most 200. Shorten"):
        jl.score(judge, [*pairs, long])
    study = jl.Study("smoke", judge, jl.Pairs([*pairs, long]))
    assert "longer than 200 tokens: long." in repr(study)
    with pytest.raises(jl.JudgelabError, match="at most 200"):
        jl.Study("smoke", judge, jl.Pairs([long]))


@pytest.mark.parametrize(("number", "edited"), [("795", "795"), ("1795", "795"), ("1407", "7")])
def test_a_split_words_tokens_are_anchors_from_the_first_that_differs(judge, number, edited):
    pair = jl.Pair("p", "d", "Text.", "It took 1400 days.", f"It took {number} days.")
    _, corrupt = judge.prompts(pair)
    tokens = [corrupt.ids[position] for position in tokenize(judge, pair).edited]
    assert [judge.tokenizer.decode(token) for token in tokens] == list(edited)


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        ([1, 3, 2, 4], [0, 1, 2, 3]),
        ([1, 7, 8, 9, 4], [0, 1, 2, 2, 3]),
        ([1, 2, 9, 3, 4], [0, 1, None, 2, 3]),
        ([1, 3, 4], [0, 2, 3]),
    ],
)
def test_tokens_align_by_the_papers_rule(corrupt, expected):
    assert counterparts([1, 2, 3, 4], corrupt) == expected


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "pocket-planted"])
def test_every_presets_template_carries_the_criterion(preset):
    template = load_template(PRESETS[preset]["template"])
    for criterion in ("Readability", "Adequacy"):
        assert template.criteria[criterion] in template.wording(criterion)[1]


def test_a_bfloat16_folder_is_analysed_in_float32(judge, pairs, tmp_path):
    judge.model.bfloat16().save_pretrained(tmp_path)
    judge.tokenizer.save_pretrained(tmp_path)
    loaded = jl.load_judge(tmp_path, template="pocket", device="cpu")
    assert loaded.model.dtype == torch.float32
    assert loaded.encode(pairs[0]) == judge.encode(pairs[0])
    assert torch.equal(loaded.model.lm_head.weight, judge.model.lm_head.weight.float())


def test_pocket_prefers_the_clean_summary(pocket):
    scores = jl.score(pocket, jl.load_pairs()[:16])
    assert (scores.clean > scores.corrupt).sum() >= 14
    assert scores.rating_mass.min() > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "poket"}, "Unknown judge 'poket'. Use a preset"),
        ({"template": "nope"}, "No template 'nope'"),
        ({"dtype": "half"}, "Unknown dtype"),
        ({"device": "abacus"}, "no device 'abacus'"),
    ],
)
def test_a_bad_argument_gets_its_remedy(options, message):
    with pytest.raises(jl.JudgelabError, match=message):
        jl.load_judge(**{"name": "tiny"} | options)


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


def test_a_gated_model_a_missing_one_and_no_network_each_get_one_line(tmp_path):
    hub = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    script = """
import huggingface_hub.constants, judgelab as jl
for name in ("owner/gated", "owner/missing", "owner/offline"):
    huggingface_hub.constants.HF_HUB_OFFLINE = "offline" in name
    try:
        jl.load_judge(name)
    except jl.JudgelabError as error:
        print(error)
"""
    settings = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
    settings |= {"no_proxy": "127.0.0.1"}
    try:
        said = subprocess.check_output([sys.executable, "-c", script], env=settings, text=True)
    finally:
        hub.shutdown()
        hub.server_close()
    gated, missing, offline = said.splitlines()
    assert "is gated" in gated and "hf auth login" in gated
    assert "Check the spelling" in missing
    assert "Check the network" in offline


def test_an_adapter_can_be_turned_down_or_kept_to_some_layers(judge, tmp_path):
    import peft

    for part in (judge.model, judge.tokenizer):
        part.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    peft.get_peft_model(judge.model, config).save_pretrained(tmp_path / "lora")

    def weights(**options):
        layers = jl.load_judge(tmp_path / "base", **options).model.model.layers
        return torch.stack([layer.mlp.up_proj.weight for layer in layers])

    base, lora = weights(), {"adapter": tmp_path / "lora"}
    added = weights(**lora) - base
    assert added.abs().max() > 0.01 and torch.equal(weights(**lora, strength=0), base)
    share = torch.tensor([0.25, 0, 0.25])[:, None, None]
    torch.testing.assert_close(
        weights(**lora, strength=0.25, adapter_layers=[0, 2]), base + share * added
    )
    with pytest.raises(jl.JudgelabError, match="from 0 to 2"):
        weights(**lora, adapter_layers=[3])
    with pytest.raises(jl.JudgelabError, match="no adapter"):
        weights(strength=0.5)


def test_a_templates_examples_are_earlier_turns(judge, pairs):
    tokenizer = copy.deepcopy(judge.tokenizer)
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    chat = jl.Judge("chat", judge.model, tokenizer, judge.template).with_template(
        "prometheus-turns"
    )
    text = chat.prompts(pairs[0])[0].text
    assert [turn[:9] for turn in text.split("[assistant]")[1:]] == [f"Rating: {n}" for n in "42513"]
    assert text.endswith(f"{pairs[0].summary}Rating: ")
