"""Computed sentences for notebooks. They show as text, whatever characters they hold."""

import html
import re

import pandas as pd

from judgelab.corpus.pairs import pairs_from


def as_html(text: str) -> str:
    """Escaped, and with each dollar sign in its own element, where MathJax cannot pair it."""
    return html.escape(text).replace("$", "<span>$</span>")


def marked(text: str, spans: list[tuple[int, int]]) -> str:
    parts = []
    done = 0
    for start, end in spans:
        parts += [as_html(text[done:start]), f"<mark>{as_html(text[start:end])}</mark>"]
        done = end
    return "".join(parts) + as_html(text[done:])


def shaded_words(text: str, words: pd.DataFrame, full: float) -> str:
    """The table of `explain` as HTML. An effect of `full`, or the largest, gets the full colour."""
    parts = []
    done = 0
    full = max(full, words.effect.abs().max())
    for word in words.itertuples():
        colour = "213,94,0" if word.effect < 0 else "1,115,178"
        look = f"background:rgba({colour},{0.7 * abs(word.effect) / full:.2f})"
        parts += [
            as_html(text[done : word.start]),
            f'<span style="{look}" title="{word.effect:+.2f}">',
        ]
        parts += [as_html(word.word), "</span>"]
        done = word.end
    return "".join(parts)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else re.sub('y$', 'ie', noun) + 's'}"


class Sentences(str):
    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "".join(f"<p>{as_html(line)}</p>" for line in self.splitlines())


def say(*paragraphs: str) -> Sentences:
    return Sentences("\n".join(paragraphs))


def account(table: pd.DataFrame) -> Sentences:
    """How many of a sweep's pairs each filter dropped, and where its numbers came from."""
    facts = table.attrs
    if "source" in facts:
        return say(f"Source: {facts['source']}.")
    dropped = "; ".join(f"{n} because {why}" for why, n in facts["dropped"].items()) or "none"
    sources = "; ".join(f"{n} {where}" for where, n in facts["sources"].items()) or "none"
    if "facts" in facts:
        kept = f"{table.document_id.nunique()} facts, of {facts['facts']}"
    else:
        pairs = len(table.filter(["pair_id", "format"]).drop_duplicates())
        kept = f"{pairs_from(pairs, table.document_id.nunique())}, of {facts['pairs']}"
        kept += " (a pair counts once in each format)" if "format" in table else ""
    return say(f"Kept {kept}. Dropped: {dropped}. Source: {sources}.")
