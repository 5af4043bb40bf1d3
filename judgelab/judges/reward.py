"""Reward models: a decoder with a scalar head, run as a language model with one logit."""

from typing import Any

import torch

from judgelab.errors import JudgelabError


def is_reward_model(config: Any) -> bool:
    kinds = config.architectures or ()
    return config.num_labels == 1 and any(k.endswith("ForSequenceClassification") for k in kinds)


def with_score_as_logit(classifier: Any) -> Any:
    """The classifier's own modules, with its head where the engines look for the unembedding."""
    from transformers import AutoModelForCausalLM

    config = classifier.config
    if not isinstance(getattr(classifier, "score", None), torch.nn.Linear):
        raise JudgelabError(
            f"{type(classifier).__name__} is not read at its last token. Name a reward model that "
            "is a decoder with a linear head."
        )
    config.tie_word_embeddings = False
    if getattr(config, "final_logit_softcapping", None):  # a score is never capped
        config.final_logit_softcapping = None
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    setattr(model, model.base_model_prefix, classifier.base_model)
    model.lm_head = classifier.score
    return model
