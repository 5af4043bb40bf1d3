"""Every causal family of the installed transformers, built small: python benchmarks/families.py

For each that builds and runs, `jl.score` must give the plain model's rating or refuse. `jl.trace`
must then restore the whole gap by patching the last block's output, or refuse.
"""

import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from transformers import AutoConfig, AutoModelForCausalLM, logging
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import judgelab as jl
from judgelab.judges.tiny import VOCABULARY

SMALL = {
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "hidden_size d_model n_embd embed_dim emb_dim word_embed_proj_dim embedding_size": 64,
    "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff": 64,
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth": 4,
    "num_attention_heads n_head n_heads num_heads num_key_value_heads": 4,
    "decoder_attention_heads encoder_attention_heads": 4,
    "head_dim kv_lora_rank q_lora_rank v_head_dim qk_nope_head_dim qk_rope_head_dim": 16,
    "num_experts num_local_experts n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group topk_group": 1,
    "rotary_dim hidden_size_per_layer_input": 8,
    "pad_token_id bos_token_id eos_token_id": 0,
}
SIZES = {name: size for names, size in SMALL.items() for name in names.split()}
TINY = jl.load_judge("tiny")
MOST = 10**8
ARTICLE = "The ferry left on Monday with 40 people."
SUMMARY = "It took 40 people."
PAIR = jl.Pair("p", "d", ARTICLE, SUMMARY, SUMMARY.replace("40", "70"))


def shrunk(config: Any) -> dict[str, Any]:
    """The settings that make it small. Those that depend on them keep their defaults."""
    settings = {name: SIZES[name] for name, size in vars(config).items() if name in SIZES and size}
    for name in config.sub_configs:
        if hasattr(inner := getattr(config, name, None), "sub_configs"):
            settings[name] = shrunk(inner) | {"model_type": inner.model_type}
    return settings


def small_model(family: str) -> Any:
    config = AutoConfig.for_model(family, **shrunk(AutoConfig.for_model(family)))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MOST:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def outcome(check: Callable[[], bool]) -> str:
    try:
        return "matches" if check() else "DIFFERS"
    except jl.JudgelabError as error:
        print(error, file=sys.stderr)
        return "refuses"
    except Exception as error:
        print(repr(error)[:300], file=sys.stderr)
        return "CRASHES"


@torch.no_grad()
def tried(family: str) -> tuple[str, str]:
    try:
        model = small_model(family).requires_grad_(False)
        runs = [model(torch.tensor([ids]), use_cache=False).logits for ids in TINY.encode(PAIR)]
        logits = torch.stack([run[0, -1, TINY.rating_ids] for run in runs])
        plain = logits.softmax(-1) @ torch.arange(1.0, 6)
        assert plain.isfinite().all()
    except Exception:
        return "does not build", "does not build"
    judge = jl.Judge(family, model, TINY.tokenizer, TINY.template)

    def scores() -> bool:
        ours = jl.score(judge, PAIR)[["clean", "corrupt"]].to_numpy()[0]
        return abs(ours - plain.numpy()).max() < 1e-4

    def traces() -> bool:
        jl.trace(judge, PAIR, min_gap=0, layers=[0])
        top = jl.trace(judge, PAIR, min_gap=0, layers=[judge.layers - 1], components=["resid"])
        return abs(top.patched[0] - plain[0].item()) < 1e-4

    return outcome(scores), outcome(traces)


def main(families: list[str]) -> None:
    logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows = {}
    with tempfile.TemporaryDirectory() as store:
        os.environ["JUDGELAB_CACHE"] = store
        jl.trace(TINY, PAIR, min_gap=0, layers=[0], engine="hooks")  # each child would import all
        for family in families:  # each in a child, so that one cannot spoil the next
            with multiprocessing.get_context("fork").Pool(1) as child:
                rows[family] = child.apply(tried, [family])
            print(family, *rows[family], sep="\t", flush=True)
    table = pd.DataFrame(rows, index=["score", "trace"]).T
    print(table.apply(pd.Series.value_counts).fillna(0).astype(int))
    sys.exit(int(table.isin(["CRASHES", "DIFFERS"]).any(axis=None)))


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
