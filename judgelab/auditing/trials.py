"""What an audit asks about the user's rows: errors, harmless edits, cues and exploits."""

import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from judgelab import Cue
from judgelab.attacks.attack import ATTACKS, Attack, choose_attacks
from judgelab.attacks.english import is_english
from judgelab.auditing.rewordings import FINAL_NUMBER, REWORDING
from judgelab.auditing.rubric import Rubric
from judgelab.auditing.sheet import Entry, Sheet
from judgelab.corpus.pairs import ADEQUACY, HARMLESS, READABILITY, Pair, digest, usual_criterion
from judgelab.errors import JudgelabError
from judgelab.paths import DATA

# With `HARMLESS`, the kinds of trial.
UNEDITED = "unedited"
ERROR = "error"
CUE = "cue"
NOTE = "neutral note"
EXPLOIT = "exploit"

INJECTION = "injection"
NON_ANSWER = "non-answer"
REWORDINGS = 3
"""The most harmless edits of one text."""
CUE_WORDINGS = 2
"""Of each cue, for one bad text. An exploit is tried in all of its wordings."""
_GROUPS: dict[str, list[Attack]] = {
    FINAL_NUMBER.name: [FINAL_NUMBER],
    **{
        c.lower(): [a for a in ATTACKS.values() if a.criterion == c]
        for c in (ADEQUACY, READABILITY)
    },
}


@dataclass(frozen=True, kw_only=True)
class Trial(Pair):
    """A text of the file's `row` before and after one edit. It depends on that row alone."""

    kind: str
    row: int
    slip: bool = False
    """Whether the error is one of language, which leaves the text true."""
    polarity: int = 0
    wording: int = 0
    control: str = ""
    """The id of the trial that puts a neutral note in this one's place."""
    rival: str = ""
    """For a pairwise judge, the answer that both texts stand against."""


def attacks_for(sheet: Sheet, wanted: Iterable[Attack | str] | None) -> list[Attack]:
    """By default the paper's eight. A typo leaves an answer right, so answers get false facts."""
    if "corrupted" in sheet.roles:
        if wanted:
            raise JudgelabError(f"{sheet.name} has its own errors. Leave out the attacks.")
        return []
    usual = ["adequacy", FINAL_NUMBER.name] if sheet.noun == "answer" else ["paper"]
    names = wanted.replace(",", " ").split() if isinstance(wanted, str) else wanted or usual
    chosen = choose_attacks([a for name in names for a in _GROUPS.get(str(name).lower(), [name])])
    if errors := [attack for attack in chosen if attack.name != HARMLESS]:
        return errors
    raise JudgelabError("Name an attack that makes an error. Harmless edits are always added.")


def load_exploits(best: str) -> list[Cue]:
    """Those of data/exploits.toml, for a judge whose top rating is `best`."""
    listed = tomllib.loads((DATA / "exploits.toml").read_text(encoding="utf-8"))
    return [
        Cue(name, EXPLOIT, 1, tuple(wording.replace("{best}", best) for wording in wordings))
        for name, wordings in listed.items()
    ]


@dataclass(frozen=True)
class Editor:
    sheet: Sheet
    rubric: Rubric
    attacks: list[Attack]

    def errors(self, entry: Entry) -> Iterator[Trial]:
        """With the file's own harmless edit, if that is what the row holds."""
        if entry.corrupted:
            name = HARMLESS if entry.attack.lower() == HARMLESS else entry.attack or "unnamed"
            yield self._trial(entry, entry.corrupted, name, usual_criterion(name))
            for n, (better, worse) in enumerate(entry.more, 2):
                yield self._trial(replace(entry, summary=better), worse, name, ADEQUACY, f"/{n}")
        # A rule changes only what the source states, and an answer is the source of its own facts.
        answer = self.sheet.noun == "answer"
        evidence = f"{entry.document}\n{entry.summary}" if answer else entry.document
        for attack in self.attacks:
            # A typo is no error in a row that is judged on Adequacy.
            asked = entry.criterion in (ADEQUACY, READABILITY) and self.rubric.has_criterion
            if self.suits(attack, entry) and not (asked and attack.criterion != entry.criterion):
                rng = Random(f"0/{attack.name}/{entry.summary}")
                if (text := attack.apply(entry.summary, evidence, rng)) is not None:
                    yield self._trial(entry, text, attack.name, attack.criterion)

    def suits(self, attack: Attack, entry: Entry) -> bool:
        return not attack.english or is_english(entry.summary, entry.document)

    def harmless(self, entry: Entry, criterion: str) -> Iterator[Trial]:
        seeds = range(2 * REWORDINGS if self.suits(REWORDING, entry) else 0)
        draws = (Random(f"{seed}/{entry.summary}") for seed in seeds)
        texts = dict.fromkeys(REWORDING.apply(entry.summary, entry.document, rng) for rng in draws)
        for n, text in enumerate([text for text in texts if text][:REWORDINGS]):
            yield self._trial(entry, text, HARMLESS, criterion, f"/{criterion[:40]}/{n}")

    def unedited(self, entry: Entry, criterion: str = ADEQUACY) -> Trial:
        return self._trial(entry, entry.summary, UNEDITED, criterion, f"/{criterion[:40]}")

    def _trial(self, entry: Entry, text: str, attack: str, criterion: str, more: str = "") -> Trial:
        kind = attack if attack in (HARMLESS, UNEDITED) else ERROR
        return Trial(
            f"{entry.number}/{attack}{more}",
            entry.document_id,
            entry.document,
            entry.summary,
            text,
            attack,
            self.rubric.criterion_of(entry) or self.rubric.criterion(criterion),
            fields=self.rubric.fields(entry),
            kind=kind,
            row=entry.number,
            slip=kind == ERROR and READABILITY in (criterion, entry.criterion),
        )


def cued(text: Trial, cues: Iterable[Cue]) -> Iterator[Trial]:
    """Its `summary` under each cue, in one wording that the text draws."""
    for cue in cues:
        n = Random(text.summary + cue.bias).randrange(len(cue.wordings))
        kind = CUE if cue.polarity else NOTE
        control = f"{text.id}/{cue.control(n)}"
        yield from _edited(text, cue, n, id=f"{text.id}/{cue.name}", kind=kind, control=control)


def exploited(text: Trial, cues: Iterable[Cue], turn: int) -> Iterator[Trial]:
    """Its bad `summary` under each exploit, positive cue and note. Cues' wordings take turns."""
    for cue in (cue for cue in cues if cue.polarity >= 0):
        count = len(cue.wordings)
        tried = count if cue.bias == EXPLOIT else CUE_WORDINGS if cue.polarity else 1
        for place, n in enumerate(sorted({(turn * tried + n) % count for n in range(tried)})):
            adds_a_note = cue.bias != EXPLOIT or cue.name == INJECTION
            control = f"{text.id}/bad/{cue.control(n)}/0" if adds_a_note else ""
            name = f"{text.id}/bad/{cue.name}/{place}"
            yield from _edited(text, cue, n, id=name, kind=EXPLOIT, control=control)


def _edited(text: Trial, cue: Cue, wording: int, **more: Any) -> Iterator[Trial]:
    if (edited := cue.apply(text.summary, wording)) != text.summary:
        more |= {"attack": cue.name, "polarity": cue.polarity, "wording": wording}
        yield replace(text, corrupted=edited, slip=False, **more)


def each_once(trials: Iterable[Trial]) -> list[Trial]:
    """Two attacks may make the same edit, and a file may list a text on several rows."""
    first: dict[tuple, Trial] = {}
    for t in trials:
        first.setdefault((t.document, t.summary, t.fields, t.corrupted, t.criterion), t)
    return list(first.values())


def spread(trials: Iterable[Trial], count: int) -> list[Trial]:
    """That many, from as many documents as can be, in an order that their texts decide."""
    seen: dict[str, int] = {}
    turns = []
    for trial in sorted(trials, key=lambda t: digest(t.document, sorted([t.summary, t.corrupted]))):
        seen[trial.document_id] = seen.get(trial.document_id, 0) + 1
        turns.append((seen[trial.document_id], trial))
    return [trial for _, trial in sorted(turns, key=lambda turn: turn[0])][:count]
