"""A judge on an OpenAI-compatible server, read by its log-probabilities or else as it writes."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from tqdm import tqdm

from judgelab.corpus.pairs import digest
from judgelab.files import save_json
from judgelab.judges.black_box import BlackBox, NoWeights, Reply
from judgelab.judges.prompts import Side
from judgelab.judges.replies import written_score
from judgelab.judges.server import Messages, Refused, Server
from judgelab.judges.template import Template
from judgelab.sweep.store import STORED, Store

MOST_RATINGS = 11
"""On a finer scale a score has several tokens, and is taken as it is written."""
SHORT = 6
"""The tokens of a reply after the cue."""
FREE = 256
"""Those of a reply that the judge starts by itself."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ServedJudge(BlackBox):
    """`rationale` is the most tokens that it may write before its cue."""

    server: Server
    rationale: int = 0

    @classmethod
    def of(cls, server: Server, template: Template) -> ServedJudge:
        absent = NoWeights(server.model)
        return cls(server.model, absent, absent, template, server=server)

    @property
    def runs_on(self) -> str:
        return f"the server at {self.server.host}"

    def fingerprint(self) -> str:
        return digest(self.server.base_url, self.server.model)

    def lacking(self, sides: Sequence[Side]) -> list[Messages]:
        """The distinct requests that have no stored reply."""
        requests = {self._path(messages): messages for messages in map(self._messages, sides)}
        return [messages for path, messages in requests.items() if _stored(path) is None]

    def ask(self, sides: Sequence[Side], progress: bool) -> list[Reply]:
        new: dict[Path, dict] = {}
        if lacking := self.lacking(sides):
            self.server.explore(min(lacking, key=lambda messages: len(str(messages))))
            quiet = {} if progress else {"disable": True}
            pool = ThreadPoolExecutor(self.server.concurrency)
            try:
                replies = pool.map(self._request, lacking)
                bar = tqdm(replies, self.name, len(lacking), leave=False, delay=2, **quiet)
                new = dict(zip(map(self._path, lacking), bar, strict=True))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        paths = [self._path(self._messages(side)) for side in sides]
        return [
            self._read(new[path])
            if path in new
            else self._read(_stored(path))._replace(source=STORED)
            for path in paths
        ]

    def _messages(self, side: Side) -> Messages:
        template = self.template
        template.check_texts(side.document, [name for name, _ in side.fields])
        values = {f"{{{name}}}": text for name, text in side.fields}
        values |= {"{document}": side.document, "{summary}": side.text}
        values["{criterion}"] = template.named(side.criterion)
        system, prompt = (
            re.sub("|".join(map(re.escape, values)), lambda found: values[found[0]], wording)
            for wording in template.wording(side.criterion)
        )
        turns = [("system", system)] if system else []
        for example in template.examples:
            turns += [("user", example["user"]), ("assistant", example["reply"])]
        return [{"role": role, "content": said} for role, said in [*turns, ("user", prompt)]]

    def _shown(self, side: Side) -> str:
        return "\n\n".join(f"[{turn['role']}]\n{turn['content']}" for turn in self._messages(side))

    def _path(self, messages: Messages) -> Path:
        asked = messages, self.template.cue, self.template.words, self.rationale, self.attempt
        return Store.root().folder / f"replies-{self.fingerprint()}" / f"{digest(*asked)}.json"

    def _request(self, messages: Messages) -> dict[str, Any]:
        """It is stored at once. A refusal is not, as the next request may be taken."""
        template = self.template
        start = ""
        if self.server.continues and not self.rationale:  # a word's token holds the space before it
            start = template.cue.lstrip().removesuffix(" " if template.answers else "")
        try:
            reply = self.server.complete(
                messages, start, self.rationale or (SHORT if start else FREE)
            )
            ends = template.words[-1]
            first = dict(reply["tokens"][0][1]) if start and reply["tokens"] else {}
            # A 10 of two tokens starts as 1 does, so we ask what follows a 1.
            if len(ends) == 2 and ends not in first and math.exp(first.get(ends[0], -99)) > 0.002:
                following = reply["tokens"][1:2] if reply["tokens"][0][0] == ends[0] else None
                following = (
                    following or self.server.complete(messages, start + ends[0], 1)["tokens"]
                )
                reply["following"] = following[0][1] if following else []
        except Refused as refusal:
            return {"refusal": str(refusal)}
        save_json(self._path(messages), reply | {"format": 1})
        return reply

    def _read(self, reply: Any) -> Reply:
        if "refusal" in reply:
            return Reply(reply["refusal"], math.nan, math.nan)
        text = reply["text"]
        score, place = written_score(text, self.template, reply["after_cue"], reply["cut"])
        first = reply["tokens"][0][0].strip() if reply["tokens"] else None
        if reply["after_cue"] and first in self.template.words and first in text:
            # That token is the answer whatever follows it, as in a loaded model.
            chances = self._chances_at(reply, text.index(first))
        else:
            chances = {} if math.isnan(score) else self._chances_at(reply, place)
            chances = chances if chances.get(score) else {}
        if not chances:
            return Reply(text, score, score)
        mass = sum(chances.values())
        expected = sum(rating * chance for rating, chance in chances.items()) / mass
        return Reply(text, max(chances, key=chances.__getitem__), expected, mass)

    def _chances_at(self, reply: Any, place: int) -> dict[float, float]:
        """Each rating's probability at that character, or none if the tokens cannot give them."""
        template = self.template
        tokens = reply["tokens"]
        pieces = [token for token, _ in tokens]
        is_fine = len(template.ratings) > MOST_RATINGS or "." in "".join(template.words)
        if is_fine or "".join(pieces) != reply["text"]:
            return {}
        at = sum(end <= place for end in accumulate(map(len, pieces)))
        before = reply["text"][len("".join(pieces[:at])) : place]
        following = reply.get("following")
        if pieces[at].strip() == template.words[-1][0] and tokens[at + 1 :]:
            following = tokens[at + 1][1]
        return _chances(template, tokens[at][1], before, following)


def _chances(
    template: Template, tops: list, before: str, following: list | None
) -> dict[float, float]:
    """Each rating's probability, from the likeliest tokens at the score and after a 1 there.

    Empty if a likely token may be a 1 or the start of a 10, and what follows it is not known.
    """
    ratings = dict(zip(template.words, template.ratings, strict=True))
    pieces = [(token.removeprefix(before).strip(), math.exp(logprob)) for token, logprob in tops]
    chances: dict[float, float] = defaultdict(float)
    for piece, left in pieces:
        longer = [word for word in ratings if piece and word.startswith(piece) and word != piece]
        if template.answers and piece not in ratings and len(longer) == 1:
            piece = longer[0]
            longer = []
        if piece not in ratings:
            continue
        for word in set(longer) - set(dict(pieces)):
            if following is None and left > 0.02:
                return {}
            share = math.exp(dict(following or ()).get(word.removeprefix(piece), -math.inf))
            chances[ratings[word]] += left * share
            left *= 1 - share
        chances[ratings[piece]] += left
    return chances


def _stored(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None
