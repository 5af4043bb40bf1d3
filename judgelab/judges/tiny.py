"""A seeded random model and a tokenizer, made offline, to test the machinery."""

from typing import Any

import torch

from judgelab.corpus.load import SAMPLE
from judgelab.paths import DATA

VOCABULARY = 4096
ANSWERS = [" True", " False", " Yes"]
GPT2_WORDS = [" Anna", " Ben", " Clara", " David", *(f"{n:02}" for n in range(100))]
"""Some of GPT-2's single tokens, which the notebook of known answers needs."""
TINY = ("tiny", "tiny-base", "tiny-gpt2")


def tiny_preset(name: str) -> Any:
    if name != "tiny-gpt2":
        return tiny_model(seed=TINY.index(name))
    shape = {"num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 48}
    return tiny_model("gpt2", 0, vocab_size=VOCABULARY + len(GPT2_WORDS), **shape)


def tiny_tokenizer(name: str = "tiny") -> Any:
    """Byte-level BPE learned from the bundled texts, with each digit a token of its own."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(ANSWERS),
        special_tokens=["<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(SAMPLE), str(DATA / "corpus/lexicon.toml")], trainer)
    tokenizer.add_tokens(ANSWERS + GPT2_WORDS if name == "tiny-gpt2" else ANSWERS)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


def tiny_model(model_type: str = "llama", seed: int = 0, **settings: Any) -> Any:
    """Eight layers with grouped queries, and a head size that is not hidden / heads."""
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 8192,
        "initializer_range": 0.2,
    }
    if model_type == "gpt2":  # it has neither
        del shape["num_key_value_heads"], shape["head_dim"], shape["intermediate_size"]
        shape |= {"bos_token_id": 0, "eos_token_id": 0}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        config = AutoConfig.for_model(model_type, **(shape | settings))
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
