"""`judgelab pairs`: make pairs by rule or by a language model, and write them to a file."""

import json
from dataclasses import asdict
from pathlib import Path

from judgelab.corpus.attacks import make_pairs
from judgelab.corpus.load import load_articles
from judgelab.corpus.pairs import Pairs
from judgelab.corpus.writer import Writer, write_pairs
from judgelab.errors import JudgelabError
from judgelab.files import replacing

_OF_A_PROMPT = ("fields", "rationales")


def _check_target(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".jsonl", ".json"):
        raise JudgelabError(f"Pairs are written as JSON. End {path.name} in .jsonl or .json.")
    if path.exists() and not overwrite:
        raise JudgelabError(f"{path} exists. Name another file, or pass --overwrite.")


def save_pairs(pairs: Pairs, path: str | Path, made_by: str = "", overwrite: bool = False) -> None:
    """Write a file that `load_pairs` reads, whole or not at all. `made_by` goes in each row."""
    path = Path(path).expanduser()
    _check_target(path, overwrite)
    saved = ({k: v for k, v in asdict(pair).items() if k not in _OF_A_PROMPT} for pair in pairs)
    rows = [json.dumps(row | {"made_by": made_by}) for row in saved]
    text = "\n".join(rows) if path.suffix.lower() == ".jsonl" else "[\n" + ",\n".join(rows) + "\n]"
    with replacing(path) as draft:
        draft.write_text(f"{text}\n", encoding="utf-8")


def export_pairs(
    source: str | None,
    out: Path,
    attacks: str | None = None,
    k: int = 1,
    seed: int = 0,
    limit: int | None = None,
    data: str | None = None,
    held_out: bool = True,
    overwrite: bool = False,
    model: str | None = None,
    base_url: str | None = None,
    temperature: float = Writer.temperature,
    tries: int = Writer.tries,
) -> None:
    """Attack the first `limit` clean summaries of `source`. With `model`, it writes the errors."""
    _check_target(out, overwrite)
    if base_url and not model:
        raise JudgelabError("--base-url needs --model, the model that writes the errors.")
    if limit is not None and limit < 1:
        raise JudgelabError(f"--limit is a number of articles: use 1 or more, not {limit}.")
    articles = load_articles(source, data=data, held_out=held_out)[:limit]
    names = attacks.replace(",", " ").split() if attacks else None
    try:
        if model:
            writer = Writer(model, base_url, temperature, tries)
            pairs = write_pairs(articles, writer, f"{out}.replies", names, k=k, seed=seed)
        else:
            pairs = make_pairs(articles, names, k=k, seed=seed)
        if not pairs:
            raise JudgelabError(f"Nothing to write: {pairs!r}. Try other attacks or summaries.")
        save_pairs(pairs, out, model or "rules", overwrite)
    except OSError as error:
        raise JudgelabError(f"Cannot write {out} ({error}). Name another file.") from None
    print(f"Wrote {out}: {pairs!r}.")
