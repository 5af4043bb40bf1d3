"""Profiles: TOML files that name judges, their pairs, and the size of each sweep."""

import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictBool, with_config

from judgelab.bias.answers import Answer, load_answers
from judgelab.circuits.tasks import load_task_pairs
from judgelab.corpus.load import are_authors_files, load_pairs
from judgelab.corpus.pairs import Pairs
from judgelab.corpus.public import TASKS, Item, task_named
from judgelab.corpus.sets import SETS
from judgelab.corpus.tables import SUFFIXES
from judgelab.errors import JudgelabError
from judgelab.files import validated
from judgelab.judges.devices import find_dtype
from judgelab.judges.judge import Judge
from judgelab.judges.load import find_judge, load_judge
from judgelab.paths import DATA
from judgelab.study.outputs import folder_name

FOLDER = DATA / "profiles"
SWEEPS = ("score", "last", "edit", "window", "control")
OPTIONAL_SWEEPS = {"heads": 160, "gradient": 48, "everywhere": 6, "tuning": 80, "dial": 24}
METHODS = ("trace", "lens", "knockout")


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


Count = Annotated[int, Field(gt=0, strict=True)]
Amount = Annotated[float, Field(ge=0, strict=True)]
Names = Annotated[list[str], BeforeValidator(_listed)]
"""One name will do for a list."""


@with_config(extra="forbid")
@dataclass(frozen=True)
class Circuits:
    """A profile's [circuits] table, for Judge Circuits. docs/running.md explains each key."""

    judge: str | list[str] = field(default_factory=list)
    task: str = "sentiment"
    formats: Sequence[str] = ("rating", "true-false")
    sets: dict[str, str] = field(default_factory=dict)
    max_words: Count = 200
    pairs: Count = 120
    others: Count = 40
    traced: Names = field(default_factory=lambda: [*TASKS])
    edges: Count = 2000
    steps: Count = 5
    pilot: Count | None = None
    curve: Count = 16
    dose: Count | None = None
    exact: Count = 4
    each: Count = 5
    facts: Count = 400
    departures: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "task", task_named(self.task))
        object.__setattr__(self, "traced", [*map(task_named, self.traced)])
        object.__setattr__(self, "sets", {task_named(k): v for k, v in self.sets.items()})
        if len(self.formats) != 2 or len({Path(form).stem for form in self.formats}) != 2:
            raise ValueError("formats must be a list of two, with different names")

    def sources(self, pairs: str | Path | None) -> dict[str, str]:
        """Each task's set or file. `pairs` replaces that of the task that the verdicts rest on."""
        return self.sets | ({self.task: str(pairs)} if pairs else {})

    def load(
        self,
        task: str,
        pairs: str | Path | None,
        data: str | Path | None,
        held_out: bool,
        length: Callable[[Item], int] | None = None,
    ) -> Pairs:
        """A task that is only shown goes without a set that is not on the hub."""
        source = self.sources(pairs).get(task)
        if source in SETS and not (SETS[source].hub or data or task == self.task):
            return Pairs([], {"the set is not on the hub, and needs DATA=": 1})
        return load_task_pairs(
            task, source, length=length, data=data, held_out=held_out, max_words=self.max_words
        )


@with_config(extra="forbid")
@dataclass(frozen=True)
class Bias:
    """A profile's [bias] table, for Inside the Unfair Judge. docs/running.md explains each key."""

    judge: str | list[str] = field(default_factory=list)
    template: str | None = None
    cues: str | None = None
    sets: Names = field(default_factory=list)
    unseen: Names = field(default_factory=lambda: ["computing", "history"])
    max_words: Count = 400
    answers: Count = 160
    gate: Count = 1000
    wordings: Count = 2
    delta: Amount = 1.0
    follow: Count = 14
    repair: Count = 150
    departures: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", float(self.delta))
        for name in ("sets", "unseen"):
            object.__setattr__(self, name, [text.lower() for text in getattr(self, name)])

    def load(
        self, pairs: str | Path | None, data: str | Path | None, held_out: bool
    ) -> list[Answer]:
        return load_answers(pairs or self.sets or None, data=data, held_out=held_out)


@with_config(extra="forbid")
@dataclass(frozen=True)
class Known:
    """A profile's [known] table, for the notebook of known answers: `pairs` of each task."""

    judge: str = "gpt2"
    pairs: Count = 48


@with_config(extra="forbid")
@dataclass(frozen=True)
class Swap:
    """A profile's [swap] table, for the notebook on position bias."""

    judge: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    template: str | None = None
    pairs: Count = 40


@with_config(extra="forbid")
@dataclass(frozen=True)
class Profile:
    """`samples` gives each sweep its number of pairs.

    They come from `documents` documents, or from more if those have too few for "last".
    """

    name: str
    judge: str | list[str]
    min_gap: Amount
    documents: Count
    samples: dict[str, Count]
    pairs: str | None = None
    held_out: StrictBool = True
    max_words: Count | None = None
    templates: dict[str, dict[str, str]] = field(default_factory=dict)
    bases: dict[str, str] = field(default_factory=dict)
    beside: list[str] = field(default_factory=list)
    departures: dict[str, str] = field(default_factory=dict)
    rounds: Count = 1
    screen: StrictBool = False
    jobs: Count = 1
    notebooks: str | None = None
    dtype: str | None = None
    device: str | None = None
    circuits: Circuits = field(default_factory=Circuits)
    bias: Bias = field(default_factory=Bias)
    known: Known = field(default_factory=Known)
    swap: Swap = field(default_factory=Swap)

    def __post_init__(self) -> None:
        if set(self.samples) - set(OPTIONAL_SWEEPS) != set(SWEEPS):
            raise ValueError(
                f"[samples] must give {', '.join(SWEEPS)}, "
                f"and may give {', '.join(OPTIONAL_SWEEPS)}"
            )
        find_dtype(self.dtype)
        if not self.judges:
            raise ValueError("judge must name one judge or more")
        if len(set(map(folder_name, self.in_folders))) < len(self.in_folders):
            raise ValueError("two judges end in the same name, and would share a folder")
        if any(set(methods) - set(METHODS) for methods in self.templates.values()):
            raise ValueError(f"[templates.<judge>] may give {', '.join(METHODS)}")

    @property
    def judges(self) -> list[str]:
        return _listed(self.judge)

    @property
    def casts(self) -> dict[str, list[str]]:
        """Each paper's judges, by the letters of its claims."""
        named = {"BS": self.judge, "JC": self.circuits.judge, "UJ": self.bias.judge}
        return {paper: _listed(judges) or self.judges for paper, judges in named.items()}

    @property
    def in_folders(self) -> list[str]:
        """If any paper has several judges, each judge's outputs go to a folder of its own."""
        several = any(len(judges) > 1 for judges in self.casts.values())
        return list(dict.fromkeys(chain(*self.casts.values()))) if several else []

    def departs(self, judges: list[str], source: str | Path | None) -> list[str]:
        """The departures that remain, once the authors' pairs or other prompts are put in."""
        supplied = {"pairs"} if are_authors_files(source or self.pairs) else set()
        named = [self.templates.get(judge, {}).get(m, "") for judge in judges for m in METHODS]
        if all(name.lower().endswith(".toml") for name in named):
            supplied.add("prompts")
        return [text for topic, text in self.departures.items() if topic not in supplied]

    def load_judge(self, name: str | Path, **options: Any) -> Judge:
        """`jl.load_judge`, in the profile's dtype and on its device."""
        return load_judge(name, dtype=self.dtype, device=self.device, **options)

    def size(self, sweep: str) -> int:
        return (OPTIONAL_SWEEPS | self.samples)[sweep]

    def load_pairs(self, source: str | Path | None, data: str | Path | None) -> Pairs:
        """The pairs of `source`, or else the profile's own, each with its harmless control."""
        return load_pairs(
            source or self.pairs,
            rounds=self.rounds,
            control=True,
            data=data,
            held_out=self.held_out,
            max_words=self.max_words,
        )


def load_profile(
    source: str | Path | Profile, dtype: str | None = None, device: str | None = None
) -> Profile:
    """A bundled profile by name, or the user's own by path, with any other dtype and device."""
    profile = source if isinstance(source, Profile) else _read(source)
    return replace(profile, dtype=dtype or profile.dtype, device=device or profile.device)


def _read(source: str | Path) -> Profile:
    bundled = {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}
    path = bundled.get(str(source).strip().lower(), Path(source).expanduser())
    if not path.is_file():
        raise JudgelabError(
            f"Unknown profile {str(source)!r}. Use {', '.join(bundled)} or a TOML file."
        )

    def located(name: str) -> str:
        return str(path.parent / name) if name.lower().endswith((".toml", *SUFFIXES)) else name

    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        profile = validated(Profile, settings | {"name": path.stem})
        sets = {task: located(name) for task, name in profile.circuits.sets.items()}
        circuits = replace(
            profile.circuits, sets=sets, formats=[*map(located, profile.circuits.formats)]
        )
        template, cues = (
            name and located(name) for name in (profile.bias.template, profile.bias.cues)
        )
        bias = replace(profile.bias, template=template, cues=cues)
        templates = {
            find_judge(judge)["name"]: {method: located(name) for method, name in methods.items()}
            for judge, methods in profile.templates.items()
        }
        swap = replace(
            profile.swap, template=profile.swap.template and located(profile.swap.template)
        )
        bases = {find_judge(judge)["name"]: base for judge, base in profile.bases.items()}
    except ValueError as error:
        raise JudgelabError(
            f"The profile {path} is malformed: {error}. Start from {bundled['laptop']}."
        ) from None
    return replace(
        profile, templates=templates, bases=bases, circuits=circuits, bias=bias, swap=swap
    )
