"""The `judgelab` command: arguments in, calls out. A command's module is imported when it runs."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from judgelab.errors import BelowTarget, JudgelabError, is_full_disk

ROLES: tuple[str, ...] = ("document", "summary", "question", "answer", "reference", "corrupted")
ROLES += ("answer-a", "answer-b", "criterion")
DEFAULT = "default: %(default)s"
DATA_HELP = "a folder of public sets, such as cnndm/ and sst5/, in place of the hub"


def _rate(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (rate := float(text.removesuffix("%")) / (100 if "%" in text else 1)) <= 1:
            return rate
    raise argparse.ArgumentTypeError(f"give a rate such as 0.8 or 80%, not {text}")


def _layers(text: str) -> list[int]:
    """Such as "0-20,25"."""
    with suppress(ValueError):
        ends = [[int(end) for end in part.split("-", 1)] for part in text.split(",")]
        if all(each[0] <= each[-1] < 10_000 for each in ends):
            return [layer for each in ends for layer in range(each[0], each[-1] + 1)]
    raise argparse.ArgumentTypeError(f"give layers such as 0-20 or 3,5,7-9, not {text}")


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="cpu, cuda:1, or auto for several GPUs (default: CUDA if there is one)"
    )
    parser.add_argument("--dtype", help="float32, float16, bfloat16, float64, int8 or nf4")


class _Column(argparse.Action):
    """Gathers the column flags in `columns`, by role."""

    def __call__(self, parser: Any, options: Any, name: Any, flag: Any = None) -> None:
        options.columns = (options.columns or {}) | {self.const: name}


def _add_file_and_judge(parser: argparse.ArgumentParser, to_tune: bool = False) -> None:
    add = parser.add_argument
    usual = "" if to_tune else " (default: pocket, or pocket-multi for answers)"
    add("file", type=Path, help="CSV, TSV, Excel, JSON, JSONL or Parquet")
    add("--judge", required=to_tune, help=f"a preset, hub id or folder{usual}")
    add("--template", help="a TOML file with your prompt and scale, or a bundled one's name")
    add("--adapter", help="a PEFT folder or hub id")
    _add_device(parser)
    add("--limit", type=int, help="take only this many rows")
    add("--attacks", help="names, paper, review, adequacy or readability, with commas between")
    if not to_tune:
        add("--cues", metavar="FILE", help="a TOML file of your own bias cues, beside ours")
        add("--pass-at", metavar="SCORE", help="the lowest that passes (default: over the middle)")
    add("--label-column", metavar="NAME", help="your own labels")
    add(
        "--label-scale",
        metavar="WORST,BEST",
        help="such as 1,5 or yes,no; for two answers, the labels that most favour each, as in "
        "--label-scale=-3,3",
    )
    columns = parser.add_argument_group("to name a column, or to say that there is none")
    for role in ROLES:
        named = {"dest": "columns", "const": role.replace("-", "_"), "metavar": "NAME"}
        columns.add_argument(f"--{role}-column", action=_Column, **named)  # type: ignore[arg-type]


def _audit_parser(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_file_and_judge(parser)
    add("--out", type=Path, help="a folder (default: runs/audit/<the file's name>)")
    add("--base-url", metavar="URL", help="--judge is a model on this OpenAI-compatible server")
    add("--concurrency", type=int, default=16, help=f"requests at a time; {DEFAULT}")
    scale = "--judge is a function, such as grade.py:grade, with these lowest and highest scores"
    add("--scale", type=lambda text: text.split(","), metavar="LOW,HIGH", help=scale)
    add("--quick", action="store_true", help="errors, exploits and labels only")
    add(
        "--dry-run", action="store_true", help="show the prompt, and the requests or time to expect"
    )
    gate = "exit with 3 if a smaller share of errors is caught, or an exploit works"
    add("--fail-under", type=_rate, metavar="RATE", help=gate)
    parser.set_defaults(call="auditing.command:run_audit")


def _tune_parser(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_file_and_judge(parser, to_tune=True)
    add("--out", type=Path, required=True, help="a folder for the adapter")
    add("--layers", type=_layers, help="train only these, such as 0-20 (default: all)")
    add("--components", nargs="+", choices=["attn", "mlp"], help="default: both")
    add("--steps", type=int, help="of up to four pairs each (default: 100)")
    add("--rank", type=int, help="of the LoRA (default: 8)")
    add("--learning-rate", type=float, help="default: 0.0006")
    add("--seed", type=int, help="default: 0")
    parser.set_defaults(call="training.tune:run_tune")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "judgelab", description="See how an LLM judge forms its score."
    )
    commands = parser.add_subparsers(required=True, metavar="command")

    run = commands.add_parser("reproduce", help="run the notebooks, computing everything")
    run.add_argument("--nb", dest="notebooks", help="notebooks by number or name, such as 01,03")
    run.add_argument(
        "--profile", default="laptop", help="laptop (default), another bundled one, or a file"
    )
    run.add_argument("--judge", help="a preset, a hub id or a folder")
    run.add_argument("--pairs", help="a file or folder of pairs or answers, or a public set")
    run.add_argument("--data", help=DATA_HELP)
    run.add_argument("--out", type=Path, help="where outputs go (default: runs/<profile>)")
    run.add_argument("--workers", type=int, help="spread documents over this many Ray workers")
    run.add_argument("--ray", metavar="ADDRESS", help="join this Ray cluster, and start none here")
    _add_device(run)
    run.set_defaults(call="study.runner:reproduce")

    stage = commands.add_parser(
        "fetch", help="download a profile's models and data, for offline use"
    )
    stage.add_argument("--profile", default="laptop", help="as for reproduce")
    stage.add_argument("--judge", help="in place of the profile's judges")
    stage.add_argument("--pairs", help="more public sets, such as xsum")
    stage.set_defaults(call="study.workspace:fetch")

    _audit_parser(commands.add_parser("audit", help="report on your judge, from your file"))

    both = commands.add_parser("compare", help="two audits of one file; exit 3 if NEW is worse")
    both.add_argument("old", metavar="OLD", type=Path, help="an audit's folder")
    both.add_argument("new", metavar="NEW", type=Path, help="another's")
    both.add_argument("--out", type=Path, help="a folder (default: one under runs/compare)")
    both.set_defaults(call="auditing.compare:run_compare")

    fix = commands.add_parser("repair", help="train an adapter against cues, exploits and order")
    _add_file_and_judge(fix)
    fix.add_argument("--out", type=Path, required=True, help="a new folder for the adapter")
    fix.add_argument("--steps", type=int, help="of training (default: 150)")
    fix.set_defaults(call="auditing.repair:run_repair")

    _tune_parser(commands.add_parser("tune", help="train a model to judge, on your file"))

    start = commands.add_parser("init", help="copy the notebooks and the manual to a folder")
    start.add_argument("folder", type=Path)
    start.set_defaults(call="study.workspace:init")

    pairs = commands.add_parser("pairs", help="write a pair file, by rule or with a language model")
    pairs.add_argument(
        "source", nargs="?", help="a file, cnndm or xsum (default: the sample corpus)"
    )
    pairs.add_argument("--out", type=Path, required=True, help="a .jsonl or .json file")
    pairs.add_argument("--attacks", help="names, paper (default) or review, with commas between")
    pairs.add_argument("--k", type=int, default=1, help="errors in a summary (default: 1)")
    pairs.add_argument("--seed", type=int, default=0, help="another seed gives other errors")
    pairs.add_argument("--limit", type=int, help="take only this many articles")
    pairs.add_argument("--data", help=DATA_HELP)
    pairs.add_argument(
        "--training-articles",
        dest="held_out",
        action="store_false",
        help="of cnndm or xsum, the nine tenths that pocket was trained on, not the held-out tenth",
    )
    pairs.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    model = pairs.add_argument_group("to have a language model write the errors")
    model.add_argument("--model", help="its name on the server, such as gpt-4o")
    model.add_argument("--base-url", help="an OpenAI-compatible server (default: OpenAI's)")
    model.add_argument("--temperature", type=float, default=0.7, help=DEFAULT)
    model.add_argument("--tries", type=int, default=3, help=f"for each pair; {DEFAULT}")
    pairs.set_defaults(call="attacks.command:export_pairs")

    train = commands.add_parser("train", help="train the bundled adapters; a stopped run resumes")
    train.add_argument(
        "--adapter", help="pocket, pocket-multi, planted (default: those) or pocket-large"
    )
    train.add_argument("--data", help=DATA_HELP)
    train.add_argument("--out", type=Path, default=Path("runs/train"), help="default: runs/train")
    train.add_argument("--steps", type=int, help="default: the adapter's recipe")
    train.add_argument("--seed", type=int, default=0, help="another seed for pocket; default: 0")
    train.add_argument("--layers", type=_layers, help="train only these of pocket, such as 12-20")
    train.set_defaults(call="training.command:train")

    check = commands.add_parser("doctor", help="check this installation, with no network")
    check.add_argument("--device", help="default: CUDA if there is one")
    check.add_argument("--out", type=Path, default=Path("judgelab-doctor.txt"), help=DEFAULT)
    check.set_defaults(call="study.doctor:doctor")

    hand = commands.add_parser("pack", help="zip a run's estimates and tables, for make publish")
    hand.add_argument("folder", type=Path, help="such as runs/paper-quick")
    hand.set_defaults(call="study.workspace:pack")

    jupyter = commands.add_parser("lab", help="open JupyterLab on the notebooks")
    jupyter.add_argument("options", nargs="*", help="for JupyterLab, after --")
    jupyter.set_defaults(call="study.workspace:lab")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        resolve_name(f"judgelab.{options.pop('call')}")(**options)
    except JudgelabError as error:
        print(f"judgelab: {error}", file=sys.stderr)
        return 3 if isinstance(error, BelowTarget) else 1
    except OSError as error:
        if not is_full_disk(error):
            raise
        print(
            "judgelab: the disk is full. Make room, and run the same command again.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("judgelab: stopped. The same command resumes from here.", file=sys.stderr)
        return 130
    return 0
