"""A seeded random model and a tokenizer, made offline, to test the machinery."""

from typing import Any

import torch

from judgelab.corpus.load import SAMPLE
from judgelab.paths import DATA

VOCABULARY = 4096
ANSWERS = [" True", " False", " Yes"]


def tiny_tokenizer() -> Any:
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
    tokenizer.add_tokens(ANSWERS)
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
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        config = AutoConfig.for_model(model_type, **(shape | settings))
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
