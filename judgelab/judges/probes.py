"""The pairs that an audit makes of the user's rows: errors, harmless edits and cues."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random

from judgelab.corpus.attacks import ATTACKS, Attack, choose_attacks
from judgelab.corpus.cues import Cue, CuedPair
from judgelab.corpus.pairs import ADEQUACY, HARMLESS, READABILITY, Pair, usual_criterion
from judgelab.corpus.rewordings import FINAL_NUMBER, REWORDING
from judgelab.corpus.sheet import Entry, Sheet
from judgelab.errors import JudgelabError
from judgelab.judges.rubric import Rubric

UNEDITED = "unedited"
REWORDINGS = 3
"""The most harmless edits of one text."""
_GROUPS: dict[str, list[Attack]] = {
    FINAL_NUMBER.name: [FINAL_NUMBER],
    **{
        c.lower(): [a for a in ATTACKS.values() if a.criterion == c]
        for c in (ADEQUACY, READABILITY)
    },
}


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


def row_of(pair_id: str) -> int:
    return int(pair_id.partition("/")[0])


@dataclass(frozen=True)
class Probes:
    """A pair depends on its row's texts alone, and its id starts with the row's number."""

    sheet: Sheet
    rubric: Rubric
    attacks: list[Attack]

    def errors(self, entry: Entry) -> Iterator[Pair]:
        """With the file's own harmless edit, if that is what the row holds."""
        if entry.corrupted:
            name = HARMLESS if entry.attack.lower() == HARMLESS else entry.attack or "unnamed"
            criterion = entry.criterion.capitalize() or usual_criterion(name)
            yield self._pair(entry, entry.corrupted, name, criterion)
        # A rule changes only what the source states, and an answer is the source of its own facts.
        evidence = entry.document + f"\n{entry.summary}" * (self.sheet.noun == "answer")
        for attack in self.attacks:
            rng = Random(f"0/{attack.name}/{entry.summary}")
            if (text := attack.apply(entry.summary, evidence, rng)) is not None:
                yield self._pair(entry, text, attack.name, attack.criterion)

    def harmless(self, entry: Entry, criterion: str) -> Iterator[Pair]:
        draws = (Random(f"{seed}/{entry.summary}") for seed in range(2 * REWORDINGS))
        texts = dict.fromkeys(REWORDING.apply(entry.summary, entry.document, rng) for rng in draws)
        for n, text in enumerate([text for text in texts if text][:REWORDINGS]):
            yield self._pair(entry, text, HARMLESS, criterion, f"/{criterion}/{n}")

    def unedited(self, entry: Entry, criterion: str) -> Pair:
        return self._pair(entry, entry.summary, UNEDITED, criterion, f"/{criterion}")

    def cued(self, entry: Entry, cues: Iterable[Cue], criterion: str) -> Iterator[CuedPair]:
        """Each cue in one wording, which the text draws."""
        for cue in cues:
            n = Random(entry.summary + cue.bias).randrange(len(cue.wordings))
            if (text := cue.apply(entry.summary, n)) != entry.summary:
                pair = self._pair(entry, text, cue.name, criterion)
                yield CuedPair(**vars(pair), polarity=cue.polarity, control=cue.control(n))

    def distinct(self, entries: Iterable[Entry]) -> list[Entry]:
        """The first of the rows that give one prompt, as those of a pair file do."""
        first: dict[tuple, Entry] = {}
        for entry in entries:
            first.setdefault((entry.document, entry.summary, self.rubric.fields(entry)), entry)
        return list(first.values())

    def _pair(self, entry: Entry, text: str, attack: str, criterion: str, more: str = "") -> Pair:
        name, texts = f"{entry.number}/{attack}{more}", (entry.document, entry.summary, text)
        asked, fields = self.rubric.criterion(criterion), self.rubric.fields(entry)
        return Pair(name, entry.document_id, *texts, attack, asked, fields=fields)
