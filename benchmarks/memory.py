"""The peak GPU memory of a profile's notebooks: python benchmarks/memory.py paper --limit 22

Random weights of Llama-3-8B's shape stand in for the judge and its base, and take 16 GB of disk.
The articles have 1.5 tokens for each word that the profile allows. Batches grow with the free
memory, so PyTorch is held to the `limit`. The samples are cut: a sweep holds one document at once.
"""

import argparse
import json
import os
import re
import tempfile
from pathlib import Path

import nbformat
import papermill
import torch
from timing import llama_shaped

import judgelab as jl
from judgelab.judges.load import PRESETS
from judgelab.judges.tiny import tiny_tokenizer
from judgelab.paths import DATA
from judgelab.study.profiles import load_profile
from judgelab.study.runner import find_notebooks, paper_of

BEFORE = """import torch
torch.cuda.set_per_process_memory_fraction({} * 1e9 / torch.cuda.mem_get_info()[1])"""
AFTER = "print(torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9)"


def stand_ins(hub: Path) -> None:
    if not (weights := hub / "weights").exists():
        judge = llama_shaped(torch.float16)
        judge.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
        for part in judge.model, judge.tokenizer:
            part.save_pretrained(weights)
        judge.model.to("meta")
        torch.cuda.empty_cache()
        for name in "themis", "llama-3-8b", "llama-3.1-8b":
            repo = hub / f"models--{PRESETS[name]['model'].replace('/', '--')}"
            for folder in "snapshots", "refs":
                (repo / folder).mkdir(parents=True)
            (repo / "snapshots" / ("0" * 40)).symlink_to(weights)
            (repo / "refs/main").write_text("0" * 40)


def inputs(name: str, folder: Path) -> dict[str, str]:
    """The notebooks' parameters: the profile with small samples, and articles of its length."""
    text = (DATA / f"profiles/{name}.toml").read_text(encoding="utf-8")
    samples, rest = text.split("[samples]")[1].partition("\n\n")[::2]
    text = text.split("[samples]")[0] + "[samples]" + re.sub(r"= \d+", "= 8", samples) + "\n" + rest
    text = re.sub(r"(?m)^sets = \[.*", "", text)
    text = text.replace("answers = 4500", "answers = 70\ndelta = 0\nfollow = 2\nrepair = 8")
    (folder / "profile.toml").write_text(re.sub(r"documents = \d+", "documents = 4", text))
    tokens = int(1.5 * (load_profile(name).max_words or 0))
    articles = jl.load_pairs().articles()[:4]
    tokenizer = tiny_tokenizer()
    ids = {a.id: tokenizer.encode(f"{a.document} " * 20, verbose=False)[:tokens] for a in articles}
    texts = {
        "articles": {
            key: tokenizer.decode(own, skip_special_tokens=True) for key, own in ids.items()
        },
        "human_responses": {a.id: a.summary for a in articles},
    }
    (folder / "cnndm").mkdir()
    for part, own in texts.items():
        (folder / f"cnndm/cnn_train_{part}.json").write_text(json.dumps(own))
    return {"profile": str(folder / "profile.toml"), "data": str(folder)}


def measure(path: Path, parameters: dict[str, str], limit: float, folder: Path) -> str:
    notebook = nbformat.read(path, 4)
    first, last = (nbformat.v4.new_code_cell(code) for code in (BEFORE.format(limit), AFTER))
    notebook.cells = [first, *notebook.cells, last]
    done = papermill.execute_notebook(
        notebook,
        folder / path.name,
        parameters,
        progress_bar=False,
        extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
    )
    held, reserved = map(float, done.cells[-1].outputs[0].text.split())
    return f"{path.stem}: {held:.1f} GB in tensors, and {reserved:.1f} GB reserved"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", choices=["paper", "paper-quick"])
    parser.add_argument("--limit", type=float, required=True, help="in GB")
    parser.add_argument("--nb", help="default: those of Beyond Scores")
    parser.add_argument("--hub", type=Path, help="a folder that keeps the stand-ins between runs")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        stand_ins(hub := (given.hub or folder / "hub").resolve())
        os.environ |= {"HF_HUB_CACHE": str(hub), "HF_HUB_OFFLINE": "1"}
        os.environ |= {f"JUDGELAB_{name}": str(folder / name) for name in ("CACHE", "OUT")}
        parameters = inputs(given.profile, folder)
        for path in find_notebooks(given.nb or load_profile(given.profile).notebooks):
            if given.nb or paper_of(path) == "BS":
                print(given.profile, measure(path, parameters, given.limit, folder), flush=True)
