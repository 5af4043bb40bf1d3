"""CNN/DailyMail and XSum, from local files or the hub, split for training by article."""

import json
from pathlib import Path

from judgelab.corpus.pairs import Article, digest
from judgelab.corpus.public import from_hub
from judgelab.errors import JudgelabError

SIZE = 1000
_HUB = {
    "cnndm": ("abisee/cnn_dailymail", "3.0.0", "article", "highlights"),
    "xsum": ("EdinburghNLP/xsum", None, "document", "summary"),
}
_FILES = {"cnndm": "cnndm/cnn_train", "xsum": "xsum/xsum_train"}
NEWS = tuple(_HUB)


def load_news(name: str, data: str | Path | None = None, *, held_out: bool) -> list[Article]:
    """Of a set's first 1,000 training articles, the tenth that is held out, or the others.

    The split hashes an article's text, so duplicates fall on one side.
    """
    articles = _from_folder(name, Path(data)) if data else _from_hub(name)
    distinct = {article.document: article for article in articles}.values()
    return [
        Article(article.id, article.document, _as_prose(article.summary))
        for article in distinct
        if (int(digest(article.document), 16) % 10 == 0) == held_out
        and len(article.document.split()) >= 40
    ]


def _as_prose(highlights: str) -> str:
    """CNN's highlights are lines, with no full stop or a detached one."""
    lines = [line.removesuffix(" .").strip() for line in highlights.splitlines() if line.strip()]
    return " ".join(line if line.rstrip("\"'")[-1:] in ".?!" else f"{line}." for line in lines)


def _from_folder(name: str, folder: Path) -> list[Article]:
    paths = [folder / f"{_FILES[name]}_{part}.json" for part in ("articles", "human_responses")]
    try:
        documents, summaries = (json.loads(path.read_bytes()) for path in paths)
        return [Article(key, documents[key], summaries[key]) for key in documents]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise JudgelabError(
            f"Cannot read {name} from {folder} ({error}). It needs {paths[0]} and {paths[1].name}, "
            "JSON objects from id to text. Leave DATA out to use the hub."
        ) from None


def on_hub(name: str) -> tuple[str, str | None, str, int]:
    """The arguments of `from_hub`."""
    return *_HUB[name][:2], "train", SIZE


def _from_hub(name: str) -> list[Article]:
    rows, (document, summary) = from_hub(*on_hub(name)), _HUB[name][2:]
    return [Article(row["id"], row[document], row[summary]) for row in rows]
