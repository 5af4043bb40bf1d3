"""Which column plays which role: by the user's word, a public layout, or one of our own names."""

import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from judgelab.errors import JudgelabError
from judgelab.paths import DATA

KNOWN = tomllib.loads((DATA / "layouts.toml").read_text(encoding="utf-8"))
NAMES: dict[str, list[str]] = KNOWN["names"]
_EVERY_NAME = set().union(*NAMES.values(), *(each["has"] for each in KNOWN["layouts"].values()))
JUDGED = NAMES["summary"] + NAMES["answer"]

# The two columns that are made of a chat, if the file has no other text to judge.
EARLIER = "earlier_turns"
LAST = "last_assistant_turn"

SIDES = ("answer_a", "answer_b")
_ANY_ONE = ("attack", "id", "document_id", "domain", "topic")
"""Roles that no judge reads. Of several columns, that with the earliest name counts."""
_SIDE = re.compile(
    r"(?:response|answer|output|summary|completion|candidate|text|conversation)_?([ab12])(_\d)?"
)


@dataclass(frozen=True)
class Layout:
    """data/layouts.toml explains each key."""

    source: str = ""
    has: list[str] = field(default_factory=list)
    roles: dict[str, list[str]] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    scales: dict[str, list] = field(default_factory=dict)
    ties: list[str] = field(default_factory=list)
    faults: str = ""
    better: str = ""
    lists: str = ""
    refusal: str = ""


@dataclass(frozen=True)
class Needs:
    """A reader's roles. It needs a column for one role of each group in `needed`."""

    roles: tuple[str, ...]
    needed: tuple[tuple[str, ...], ...]
    remedy: str = "It needs one column named {role!r}"

    def how_to_name(self, role: str, name: str = "NAME") -> str:
        return self.remedy.format(role=role, flag=role.replace("_", "-"), name=name)


def layout_of(columns: Collection[str]) -> Layout:
    """All that apply, as one. Where they differ, that which names the most columns counts."""
    fitting = [each for each in KNOWN["layouts"].values() if set(each["has"]) <= set(columns)]
    merged: dict = {}
    for each in sorted(fitting, key=lambda each: len(each["has"])):
        merged |= each | {"roles": merged.get("roles", {}) | each.get("roles", {})}
    return Layout(**merged)


def side_of(name: str) -> str:
    """Which of two answers a name stands for: "a", "b", "1", "2", or else ""."""
    return found[1] if (found := _SIDE.fullmatch(name)) else ""


def is_known(name: str) -> bool:
    return name in _EVERY_NAME or bool(side_of(name))


def is_pairwise(names: Collection[str]) -> bool:
    sides = set(map(side_of, names))
    return sides >= {"a", "b"} or sides >= {"1", "2"} or SIDES[0] in layout_of(names).roles


class Roles:
    """`found` has each role's columns. `texts` has each column's cells that are not empty."""

    def __init__(
        self, file: str, texts: dict[str, list[str]], needs: Needs, named: Mapping[str, str]
    ) -> None:
        self.file = file
        self.texts = texts
        self.needs = needs
        self.layout = layout_of(texts)
        self.found: dict[str, list[str]] = {}
        for role, name in named.items():
            if name not in (*texts, "none"):
                raise JudgelabError(f"{file} has no column {name!r}. {self._listed}.")
            self.found["summary" if role == "answer" else role] = [name] if name in texts else []
        known = dict(self.layout.roles)
        if set(self.found.get("label", ())) & set(known.get("label", ())):
            self.found["label"] = known["label"]  # one of three one-hot columns stands for all
        single = self.found.get("summary") or set(self._free(JUDGED)) - {LAST}
        two = "summary" in needs.roles and is_pairwise(texts) and not single
        if compares := two or set(SIDES) & set(named):
            self._find_two_answers()
        elif is_pairwise(texts):
            known.pop("label", None)  # it is about both answers
        for role in (*needs.roles, "label", "turn"):
            if role not in SIDES and (names := self._free(known.get(role, []))):
                self.found.setdefault(role, known[role] if role == "label" else names)
        if compares and self.layout.better not in self.found["answer_a"] + self.found["answer_b"]:
            self._take("label", self._free(NAMES["winner"]))
        elif compares:
            self.found.setdefault("label", [])
        elif "summary" in needs.roles:
            self._find_judged()
        self._find_source(named)
        for role in needs.roles:
            self._take(role, self._free(NAMES.get(role, [])))
        self._check([] if compares else needs.needed)

    @property
    def _listed(self) -> str:
        return f"Its columns are {', '.join(self.texts)}"

    def _free(self, names: list[str]) -> list[str]:
        """Those that hold text, and have no role yet."""
        taken = sum(self.found.values(), self.layout.unused)
        return [name for name in names if self.texts.get(name) and name not in taken]

    def _take(self, role: str, names: list[str]) -> None:
        if role in self.found or not names:
            return
        if role not in _ANY_ONE and any(self.texts[n] != self.texts[names[0]] for n in names):
            raise self._ask(role, names)
        self.found[role] = names[:1]

    def _ask(self, role: str, names: list[str], more: str = "") -> JudgelabError:
        what = "text to judge" if role == "summary" else role
        flag = "answer" if role == "summary" and names[0] in NAMES["answer"] else role
        longest = max(names, key=lambda name: sum(map(len, self.texts[name])))
        return JudgelabError(
            f"In {self.file}, {' or '.join(map(repr, names))} could be the {what}. "
            f"{self.needs.how_to_name(flag, longest)}{more}."
        )

    def _find_two_answers(self) -> None:
        if SIDES[0] not in self.needs.roles:
            raise JudgelabError(f"{self.file} holds two answers to compare. Name one's column.")
        for role, marks in zip(SIDES, (["a", "1"], ["b", "2"]), strict=True):
            own = [name for name in self.texts if self.texts[name] and side_of(name) in marks]
            self._take(role, self.layout.roles.get(role, own))
        self._check([(side,) for side in SIDES])
        self.found["summary"] = self.found["corrupted"] = []

    def _find_judged(self) -> None:
        """A file with no column to judge has its references judged, if the reader allows that."""
        names = self._free(JUDGED)
        references = self._free(NAMES["reference"])
        asked = "question" in self.found or self._free(NAMES["question"])
        if self._free(NAMES["corrupted"]) and names[:1] != ["summary"] and not asked:
            names += references  # errors are as often put in those as in a generated summary
        if set(JUDGED).isdisjoint(self.texts) and "reference" in self.needs.needed[-1]:
            names = references
        self._take("summary", names)

    def _find_source(self, named: Mapping[str, str]) -> None:
        questions = self.found.get("question") or self._free(NAMES["question"])
        documents = self._free(NAMES["document"])
        judged = self.found.get("summary", [])
        # One word, such as "BBC", is the name of a source.
        vague = [n for n in self._free(NAMES["vague"]) if not all(map(is_word, self.texts[n]))]
        summarised = "summary" in named or set(judged) & {*NAMES["summary"], "highlights"}
        asked = {"answer", "question"} & set(named) or "document" not in self.needs.needed[0]
        if summarised and not asked:
            documents = documents if documents or vague else questions
            self.found["question"] = questions = []
        if "document" in self.found or "document" not in self.needs.roles:
            return
        sizes = {name: sum(map(len, texts)) for name, texts in self.texts.items()}
        least = max((sizes[name] for name in vague + judged), default=0)
        longer = [n for n in sizes if sizes[n] > least and not is_known(n)]
        if vague and not documents and (questions or longer):
            raise self._ask("document", vague + longer, ", or with none" if questions else "")
        self._take("document", documents + vague)

    def _check(self, needed: Iterable[tuple[str, ...]]) -> None:
        owners: dict[str, str] = {}
        for role, name in ((r, name) for r, names in self.found.items() for name in names):
            if owners.setdefault(name, role) != role:
                raise JudgelabError(
                    f"In {self.file}, {name!r} cannot be both the {owners[name]} and the {role}: "
                    "one column has one role."
                )
        for group in needed:
            if not any(map(self.found.get, group)):
                role = "answer" if "summary" in group and self.found.get("question") else group[0]
                raise JudgelabError(
                    f"{self.file} has no {role!r} column with text in it. {self._listed}. "
                    f"{self.layout.refusal or self.needs.how_to_name(role)}."
                )


def is_word(text: str) -> bool:
    return text.isascii() and len(text.split(None, 1)) == 1
