"""`judgelab tune` on 40 pairs of a new task, checked with PEFT alone: python benchmarks/tuning.py

A shop's reply is good if it confirms the item that was ordered. The texts are made by rule.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random

import pandas as pd
import peft
import torch

import judgelab as jl
from judgelab.judges.readout import expected_rating

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEMPLATE = '''prompt = """Order: {document}
Reply: {summary}
Rate the reply from 1 to 5."""
cue = "\\nRating: "'''
ITEMS = """kettle ladder pillow lamp mirror blanket hammer teapot bucket candle helmet wallet
umbrella carpet guitar basket toaster curtain shovel clock suitcase bicycle printer sofa scarf
fridge tent drill vase desk""".split()
ORDERS = ["Please send me a {}.", "I would like to buy one {}.", "Could you deliver a {} soon?"]
REPLIES = ["Your {} ships on Monday.", "We have packed the {} for you.", "The {} is on its way."]


def rows(items: list[str], count: int) -> pd.DataFrame:
    rng = Random(0)
    found = []
    for n in range(count):
        asked, other = rng.sample(items, 2)
        reply = rng.choice(REPLIES)
        order = f"Order {n + 100}. {rng.choice(ORDERS).format(asked)}"
        found.append((order, reply.format(asked), reply.format(other)))
    return pd.DataFrame(found, columns=["document", "summary", "corrupted"])


with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
    file, template, out = (Path(temporary, name) for name in ("a.csv", "a.toml", "adapter"))
    rows(ITEMS[:20], 40).to_csv(file, index=False)
    template.write_text(TEMPLATE)
    start = time.perf_counter()
    options = ["--judge", MODEL, "--template", template, "--out", out]
    subprocess.run([sys.executable, "-m", "judgelab", "tune", file, *options], check=True)
    print(f"That took {time.perf_counter() - start:.0f} s.")

    fresh = [jl.Pair(str(n), str(n), *texts) for n, *texts in rows(ITEMS[20:], 100).itertuples()]
    for adapter in None, out:
        judge = jl.load_judge(MODEL, template=template, adapter=adapter, device="cpu")
        scores = jl.score(judge, fresh)
        print(f"{judge.name} orders {jl.accuracy(scores)} of 100 pairs about other items.")
    alone = peft.AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    logits = [alone(torch.tensor([judge.encode(pair)[0]])).logits[0, -1] for pair in fresh[:20]]
    theirs = expected_rating(torch.stack(logits)[:, judge.rating_ids], judge.ratings).numpy()
    print(f"PEFT alone gives the same scores within {abs(theirs - scores.clean[:20]).max():.0e}.")
