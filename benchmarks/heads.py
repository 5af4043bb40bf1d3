"""Patch every head of GPT-2 at the last position, here and with TransformerLens's own function.

`make bench` runs it too. TransformerLens takes all pairs as one batch, and is timed on every
twelfth head, where it must give judgelab's numbers.
"""

import os
from itertools import permutations

import pandas as pd
import torch
from timing import GPU, swept, timed
from transformer_lens.patching import generic_activation_patch, layer_pos_head_vector_patch_setter

import judgelab as jl

SENTENCE = "After{} and{} finished the hike,{} handed a map to"
NAMES = [" Anna", " Ben", " Clara", " David"]
PAIRS = 8


@torch.no_grad()
def head_patching() -> None:
    model = jl.load_judge("gpt2")
    pairs = [
        jl.PromptPair(a + b, SENTENCE.format(a, b, b), SENTENCE.format(a, b, a), a, b)
        for a, b in list(permutations(NAMES, 2))[:PAIRS]
    ]
    ours, table = timed(lambda: swept(jl.trace, model, pairs, components=["head"]), 10)

    bridge = model.hooked()
    device = model.model.device
    clean, corrupt = torch.tensor([model.encode(pair) for pair in pairs], device=device).unbind(1)
    answers = [model.tokenizer.encode(f"{pair.answer}{pair.foil}") for pair in pairs]
    sites = pd.DataFrame([(n, clean.shape[1] - 1, n) for n in range(model.layers)])

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return -logits[:, -1].gather(1, torch.tensor(answers, device=device)).diff().mean()

    reading, (_, cache) = timed(
        lambda: bridge.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))
    )
    arguments = bridge, corrupt, cache, metric, layer_pos_head_vector_patch_setter, "z"
    sample, values = timed(lambda: generic_activation_patch(*arguments, index_df=sites), 10)
    theirs = reading + sample * model.heads
    same = table[table.layer == table["head"]].groupby("layer").patched.mean()
    apart = abs(same - values.cpu().numpy()).max()
    assert apart < (0.05 if GPU else 1e-4), f"TransformerLens differs by {apart}"
    print(
        f"\nHead patching on GPT-2, {PAIRS} pairs of {clean.shape[1]} tokens: {ours:.2f} s, and "
        f"TransformerLens takes {theirs / ours:.0f} times as long. They differ by {apart:.0e}."
    )


if __name__ == "__main__":
    os.environ["JUDGELAB_SHIPPED"] = "0"
    head_patching()
