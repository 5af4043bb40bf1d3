"""`judgelab doctor`: check an installation on its own device, with no network."""

import platform
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import torch

from judgelab.corpus.pairs import Pair
from judgelab.environment import environment
from judgelab.errors import JudgelabError
from judgelab.files import replacing
from judgelab.judges.devices import QUANTISED, describe_device, find_device, processor
from judgelab.judges.judge import Judge
from judgelab.judges.load import load_judge
from judgelab.judges.readout import expected_rating
from judgelab.judges.tiny import tiny_model
from judgelab.methods.knockout import knockout
from judgelab.methods.score import score
from judgelab.methods.trace import trace
from judgelab.study.runner import find_notebooks, run_notebooks

TITLE = "judgelab doctor"
LIMITS = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.15, "int8": 0.15, "nf4": 0.02}
"""The most that two ways to one rating may differ on average, in points."""
PACKAGES = "judgelab torch transformers transformer-lens peft bitsandbytes pandas papermill".split()
_ARTICLE = "The ferry left on Monday with 40 people. "
_SUMMARY = "It left with 40 people."
PAIRS = [
    Pair(n, "ferry", _ARTICLE, _SUMMARY, _SUMMARY.replace("40", n))
    for n in ("70", "12", "95", "31")
]


class Failed(Exception):
    """A check ran to its end, and its numbers are wrong."""


def _engines(dtype: str, device: torch.device) -> str:
    judge = load_judge("tiny", dtype=dtype, device=device)
    if dtype in QUANTISED:
        ids = torch.tensor([judge.encode(pair)[1] for pair in PAIRS], device=device)
        logits = torch.stack([judge.model(row[None]).logits[0, -1] for row in ids]).float().cpu()
        plain = expected_rating(logits[:, judge.rating_ids], judge.ratings).numpy()
        apart = (score(judge, PAIRS).corrupt - plain).abs().mean()
        other = "a plain forward pass"
    else:
        fast, slow = (
            pd.concat(
                method(judge, PAIRS[0], min_gap=0, engine=name) for method in (trace, knockout)
            )
            for name in ("replay", "hooks")
        )
        apart = (fast.patched - slow.patched).abs().mean()
        other = "hooks"
    found = f"replay lies {apart:.1e} points from {other}, and may lie {LIMITS[dtype]:g}"
    if not apart <= LIMITS[dtype]:
        raise Failed(found)
    return found


def _notebook(folder: Path, device: torch.device) -> str:
    parameters = {"profile": "smoke", "device": str(device)}
    if run_notebooks(find_notebooks("00"), folder, parameters, {}):
        raise Failed("00_start_here did not run; the terminal has the cause")
    return "00_start_here ran through papermill"


def _speed(device: torch.device) -> str:
    """On random weights of pocket's shape."""
    model = tiny_model(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        head_dim=64,
        num_attention_heads=9,
        num_key_value_heads=3,
        initializer_range=0.02,
    )
    judge: Judge = replace(load_judge("tiny"), model=model.to(device).requires_grad_(False))
    pairs = [replace(pair, document=_ARTICLE * 25) for pair in PAIRS]
    ids = torch.tensor([judge.encode(pairs[0])[0]], device=device)

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    one = min(seconds(lambda: model(ids).logits.cpu()) for _ in range(3))
    traced = seconds(lambda: trace(judge, pairs, min_gap=0))
    return (
        f"a forward pass of a judge of pocket's size takes {1000 * one / ids.numel():.2g} ms a "
        f"token, and a trace is {2 * judge.layers * len(pairs) * one / traced:.0f} times as fast "
        "as one pass for each patch"
    )


def _about(device: torch.device) -> list[str]:
    versions = {
        package.name.lower().replace("_", "-"): package.version for package in distributions()
    }
    return [
        TITLE,
        f"Python {platform.python_version()} on {platform.system()} {platform.machine()}",
        f"Processor: {processor()}, {torch.get_num_threads()} threads",
        f"Device: {describe_device(device)}; torch is built for CUDA {torch.version.cuda}",
        "Packages: " + ", ".join(f"{name} {versions.get(name, 'absent')}" for name in PACKAGES),
    ]


def doctor(device: str | None = None, out: Path = Path("judgelab-doctor.txt")) -> None:
    """Print each check as it ends, and write them all to `out`. One failure stops no other."""
    if out.exists() and not (out.is_file() and out.read_bytes().startswith(TITLE.encode())):
        raise JudgelabError(f"{out} is not a report of the doctor's. Name another with --out.")
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        target = find_device(device)
    lines = [*_about(target), *(f"Warning: {each.message}" for each in told)]
    failed = []
    print("\n".join(lines), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        dtypes = [d for d in LIMITS if d not in QUANTISED or find_spec("bitsandbytes")]
        checks: dict[str, Callable[[], str]] = {d: partial(_engines, d, target) for d in dtypes}
        checks["notebook"] = partial(_notebook, Path(folder, "run"), target)
        checks["speed"] = partial(_speed, target)
        settings = {"JUDGELAB_CACHE": folder, "JUDGELAB_SHIPPED": "0", "HF_HUB_OFFLINE": "1"}
        for name, check in checks.items():
            try:
                with environment(settings):
                    lines.append(f"ok      {name}: {check()}")
            except Exception as error:  # whatever broke belongs in the report
                cause = str(error) if isinstance(error, Failed) else traceback.format_exc()
                lines.append(f"FAILED  {name}: {cause.replace(str(Path.home()), '~')}")
                failed.append(name)
            print(lines[-1], flush=True)
    try:
        with replacing(out) as draft:
            draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
    except OSError as error:
        raise JudgelabError(f"Cannot write {out} ({error.strerror}). Name a file.") from None
    if failed:
        raise JudgelabError(f"Failed: {', '.join(failed)}. Attach {out} to a bug report.")
    print(f"All is well. The report is {out}")
