"""A pair as a reader sees it: both summaries with the edit marked, and its tokens by name."""

from dataclasses import dataclass

import pandas as pd

from judgelab.bias.cues import CuedPair
from judgelab.corpus.pairs import AnyPair, Pair, PromptPair
from judgelab.judges.judge import Judge
from judgelab.study.prose import as_html, marked


@dataclass(frozen=True, repr=False)
class PairView:
    pair: Pair
    prompt: str = ""

    def __repr__(self) -> str:
        _, clean, corrupt = self._names
        return f"{clean:9}{self.pair.summary}\n{corrupt:9}{self.pair.corrupted}"

    @property
    def _names(self) -> tuple[str, str, str]:
        if isinstance(self.pair, CuedPair):
            return "The question", "Uncued:", "Cued:"
        return "The article", "Clean:", "Corrupt:"

    def _repr_html_(self) -> str:
        pair = self.pair
        source, clean, corrupt = self._names
        if self.prompt:
            below = (
                "<p>The whole prompt for the second text:</p>"
                f'<pre style="white-space:pre-wrap">{as_html(self.prompt)}</pre>'
            )
        elif pair.document:
            below = f"<details><summary>{source}</summary><p>{as_html(pair.document)}</p></details>"
        else:
            below = ""
        criterion = (
            f", judged on {as_html(pair.criterion)}" if pair.criterion != pair.attack else ""
        )
        return (
            f"<p>{as_html(pair.attack)}{criterion}</p>"
            f"<p><b>{clean}</b> {marked(pair.summary, [e.clean for e in pair.edits])}<br>"
            f"<b>{corrupt}</b> {marked(pair.corrupted, [e.corrupt for e in pair.edits])}</p>{below}"
        )


def show_pair(pair: AnyPair, judge: Judge | None = None) -> PairView:
    """Both texts with the edit marked, above a `judge`'s whole prompt or the folded article."""
    if isinstance(pair, PromptPair):
        return PairView(Pair(pair.id, "", "", pair.clean, pair.corrupt, pair.id, pair.id))
    return PairView(pair, judge.prompts(pair)[1].text if judge else "")


def shaded(attention: pd.DataFrame, darkest: float) -> str:
    """One head's rows of `attention` as HTML. The first token often takes most, and is left out.

    `darkest` is the weight that gets the full colour, so that all heads share a scale.
    """
    if len(attention) < 2:
        return ""
    rest = attention[1:]
    spans = []
    for row in rest.itertuples():
        look = f"background:rgba(222,143,5,{(row.weight / max(darkest, 1e-9)) ** 0.5:.2f})"
        look += ";outline:1px solid" if row.on_edit else ""
        text = as_html(row.token.replace("\n", "↵\n"))
        spans.append(f'<span style="{look}" title="{row.weight:.1%}">{text}</span>')
    top = rest.loc[rest.weight.idxmax()]
    name = as_html(top.token.replace("\n", "↵"))
    return (
        f"<p>The last position puts {attention.weight.iloc[0]:.0%} of its attention on the first "
        f"token. Of the others, “{name}” at position {top.position} gets most: {top.weight:.0%}. "
        f"The edit is boxed, and for every head full colour is {darkest:.0%}.</p>"
        f'<p style="white-space:pre-wrap;line-height:1.5">{"".join(spans)}</p>'
    )


def with_tokens(effects: pd.DataFrame, judge: Judge, pair: AnyPair) -> pd.DataFrame:
    """One pair's trace with a `token` column, and each position listed once."""
    ids = judge.encode(pair)[1]
    rows = effects[effects.pair_id == pair.id].assign(position=lambda t: t.anchor + t.offset)
    rows = rows.drop_duplicates(
        list(rows.filter(["position", "layer", "component", "head"]))
    ).sort_values("position")
    names = [f"{judge.tokenizer.decode(ids[i])!r} {i}" for i in rows.position]
    return rows.assign(token=pd.Categorical(names, list(dict.fromkeys(names)), ordered=True))
