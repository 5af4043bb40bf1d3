from pathlib import Path

import kernel_startup
import pytest
import torch
from hypothesis import settings

import judgelab as jl
from judgelab.corpus.public import Item
from judgelab.engine.replay import Replay
from judgelab.judges.template import load_template
from judgelab.judges.tiny import tiny_model, tiny_tokenizer
from judgelab.study import outputs

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared/data"
WINDOWED = {"sliding_window": 12}
FAMILIES = {
    "llama": {},
    "mistral": WINDOWED,
    "qwen2": {**WINDOWED, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {},
    "gpt2": {},
    "gemma2": {
        **WINDOWED,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 24,
    },
    "gemma3_text": {
        **WINDOWED,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 24,
    },
}
OTHER_FAMILIES = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma4_text": {
        **WINDOWED,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 4096,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 3.0,
    },
}
"""Those that replay does not know."""


def pytest_collection_modifyitems(items):
    """The notebooks go first, so that the short tests keep both workers busy to the end."""
    items.sort(key=lambda item: not item.get_closest_marker("notebooks"))


def family_model(family):
    """Three random layers. Norms and biases are random too, so that skipping one shows."""
    if family == "gemma3":
        from transformers import Gemma3Config, Gemma3ForConditionalGeneration

        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
        text = family_model("gemma3_text").config.to_dict()
        torch.manual_seed(0)
        config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
        model = Gemma3ForConditionalGeneration(config).eval()
    else:
        model = tiny_model(
            family, num_hidden_layers=3, **(FAMILIES | OTHER_FAMILIES).get(family, {})
        )
    if family == "gemma2":
        model.set_attn_implementation("eager")  # the default ignores the cap
    generator = torch.Generator().manual_seed(1)
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn(parameter.shape, generator=generator)
    return model


def interrupt(monkeypatch, owner, name, at):
    """Let call number `at` raise KeyboardInterrupt. Gives a list that counts all calls."""
    calls, work = [], getattr(owner, name)

    def stopping(*given):
        calls.append(1)
        if len(calls) == at:
            raise KeyboardInterrupt
        return work(*given)

    monkeypatch.setattr(owner, name, stopping)
    return calls


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGELAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("JUDGELAB_OUT", str(tmp_path / "out"))
    monkeypatch.setenv("PYTHONSTARTUP", kernel_startup.__file__)
    outputs.begin(None)
    monkeypatch.delenv("JUDGELAB_SHIPPED", raising=False)
    monkeypatch.delenv("JUDGELAB_PREFIXES", raising=False)
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def few_exploits(monkeypatch):
    """Each bad text costs forty prompts. A module that tests exploits overrides this."""
    monkeypatch.setattr("judgelab.auditing.audit.EXPLOITED", 2)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def make_judge(tokenizer):
    return lambda family: jl.Judge(family, family_model(family), tokenizer, load_template("pocket"))


@pytest.fixture
def judge(make_judge):
    return make_judge("llama")


@pytest.fixture(scope="session")
def pocket():
    return jl.load_judge("pocket", device="cpu")


@pytest.fixture(scope="session")
def pairs():
    """Edits that keep the length, lengthen, shorten and insert, over two documents."""
    ferry = "The ferry left the port on Monday with 40 people. It came back at night."
    match = "The club won the match on Friday. The coach praised her team."
    left, won = "The ferry left on Monday with 40 people.", "The club won the match on Friday."
    return jl.Pairs(
        [
            jl.Pair("number", "ferry", ferry, left, left.replace("40", "70")),
            jl.Pair("typo", "ferry", ferry, left, left.replace("people", "poeple")),
            jl.Pair("cut", "match", match, won, won.replace("the match ", "")),
            jl.Pair("not", "match", match, won, won.replace("won", "never won")),
        ]
    )


@pytest.fixture(scope="session")
def reviews():
    """Task pairs of equal length under the tiny tokenizer, which differ in one token or two."""
    texts = [
        ("The ferry was early on Monday.", "The ferry was late on Monday."),
        ("It has 4 rooms and 3 doors.", "It has 7 rooms and 9 doors."),
        ("The club won the match.", "The club lost the match."),
    ]
    sides = (
        [Item("sentiment", "", t, n) for t, n in zip(pair, (5, 1), strict=True)] for pair in texts
    )
    return jl.Pairs(jl.TaskPair.of(*items) for items in sides)


@pytest.fixture
def study():
    """Eight layers of four heads, on the sample corpus."""
    return jl.Study("laptop", "tiny")


@pytest.fixture
def rigged(monkeypatch):
    """`rigged(f)` has every judge answer `f(prompt)`, which gives the logits of some tokens."""
    tokenizer, read = jl.load_judge("tiny").tokenizer, Replay.read

    def rig(answer):
        def rigged_read(engine, ids, start):
            reading = read(engine, ids, start)
            reading.logits.fill_(-30)
            for token, logit in answer(tokenizer.decode(ids)).items():
                reading.logits[tokenizer.convert_tokens_to_ids(str(token))] = logit
            return reading

        monkeypatch.setattr(Replay, "read", rigged_read)

    return rig
