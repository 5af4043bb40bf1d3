"""Profiles: TOML files that name judges, their pairs, and the size of each sweep."""

import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

from judgelab.bias.answers import Answer, load_answers
from judgelab.circuits.tasks import load_task_pairs
from judgelab.corpus.load import are_authors_files, load_pairs
from judgelab.corpus.pairs import Pairs
from judgelab.corpus.public import TASKS, Item, task_named
from judgelab.corpus.tables import SUFFIXES
from judgelab.corpus.task_sets import SETS
from judgelab.errors import JudgelabError
from judgelab.judges.devices import find_dtype
from judgelab.judges.judge import Judge
from judgelab.judges.load import find_judge, load_judge
from judgelab.paths import DATA
from judgelab.study.outputs import folder_name

FOLDER = DATA / "profiles"
SWEEPS = ("score", "last", "edit", "window", "control")
OPTIONAL_SWEEPS = {"heads": 160, "everywhere": 6, "tuning": 80, "dial": 24}
METHODS = ("trace", "lens", "knockout")


def _counts(**counts: object) -> None:
    if not all(type(n) is int and n > 0 for n in counts.values()):
        raise ValueError(f"{', '.join(counts)} must be whole numbers above 0")


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


@dataclass(frozen=True)
class Circuits:
    """A profile's [circuits] table, for Judge Circuits. docs/profiles.md explains each key."""

    judge: str | list[str] = field(default_factory=list)
    task: str = "sentiment"
    formats: Sequence[str] = ("rating", "true-false")
    sets: dict[str, str] = field(default_factory=dict)
    max_words: int = 200
    pairs: int = 120
    others: int = 40
    traced: list[str] = field(default_factory=lambda: [*TASKS])
    edges: int = 2000
    exact: int = 4
    each: int = 5
    facts: int = 400
    departures: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "task", task_named(self.task))
        object.__setattr__(self, "traced", [*map(task_named, _listed(self.traced))])
        object.__setattr__(self, "sets", {task_named(k): v for k, v in self.sets.items()})
        _counts(**{f.name: getattr(self, f.name) for f in fields(self) if f.type is int})
        named = isinstance(self.formats, list | tuple) and len(self.formats) == 2
        if not named or len({Path(form).stem for form in self.formats}) != 2:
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
        if source in SETS and not (SETS[source][1].hub or data or task == self.task):
            return Pairs([], {"the set is not on the hub, and needs DATA=": 1})
        return load_task_pairs(
            task, source, length=length, data=data, held_out=held_out, max_words=self.max_words
        )


@dataclass(frozen=True)
class Bias:
    """A profile's [bias] table, for Inside the Unfair Judge. docs/profiles.md explains each key."""

    judge: str | list[str] = field(default_factory=list)
    template: str | None = None
    cues: str | None = None
    sets: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=lambda: ["computing", "history"])
    max_words: int = 400
    answers: int = 160
    wordings: int = 2
    delta: float = 1.0
    follow: int = 14
    departures: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _counts(**{f.name: getattr(self, f.name) for f in fields(self) if f.type is int})
        if not (isinstance(self.delta, int | float) and self.delta >= 0):
            raise ValueError("delta must be a number from 0 up")
        object.__setattr__(self, "delta", float(self.delta))
        for name in ("sets", "unseen"):
            object.__setattr__(self, name, [text.lower() for text in _listed(getattr(self, name))])

    def load(
        self, pairs: str | Path | None, data: str | Path | None, held_out: bool
    ) -> list[Answer]:
        return load_answers(pairs or self.sets or None, data=data, held_out=held_out)


@dataclass(frozen=True)
class Profile:
    """`samples` gives each sweep its number of pairs.

    They come from `documents` documents, or from more if those have too few for "last".
    """

    name: str
    judge: str | list[str]
    min_gap: float
    documents: int
    samples: dict[str, int]
    pairs: str | None = None
    held_out: bool = True
    max_words: int | None = None
    templates: dict[str, dict[str, str]] = field(default_factory=dict)
    bases: dict[str, str] = field(default_factory=dict)
    beside: list[str] = field(default_factory=list)
    departures: dict[str, str] = field(default_factory=dict)
    rounds: int = 1
    screen: bool = False
    jobs: int = 1
    dtype: str | None = None
    device: str | None = None
    circuits: Circuits = field(default_factory=Circuits)
    bias: Bias = field(default_factory=Bias)

    def __post_init__(self) -> None:
        if set(self.samples) - set(OPTIONAL_SWEEPS) != set(SWEEPS):
            raise ValueError(
                f"[samples] must give {', '.join(SWEEPS)}, "
                f"and may give {', '.join(OPTIONAL_SWEEPS)}"
            )
        _counts(documents=self.documents, max_words=self.max_words or 1, rounds=self.rounds)
        _counts(jobs=self.jobs, **self.samples)
        find_dtype(self.dtype)
        if not (isinstance(self.screen, bool) and isinstance(self.held_out, bool)):
            raise ValueError("screen and held_out must be true or false")
        if not (isinstance(self.min_gap, int | float) and self.min_gap >= 0):
            raise ValueError("min_gap must be a number from 0 up")
        departures = [
            text for part in (self, self.circuits, self.bias) for text in part.departures.values()
        ]
        for texts in (self.judges or None, *self.casts.values(), self.beside, departures):
            if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
                raise ValueError(
                    "judge must be a name or a list, beside a list, and departures text"
                )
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
        return list(dict.fromkeys(chain(*self.casts.values()))) * several

    def departs(self, judges: list[str], source: str | Path | None) -> list[str]:
        """The departures that remain, once the authors' pairs or other prompts are put in."""
        mended = {"pairs"} if are_authors_files(source or self.pairs) else set()
        named = [self.templates.get(judge, {}).get(m, "") for judge in judges for m in METHODS]
        if all(name.lower().endswith(".toml") for name in named):
            mended.add("prompts")
        return [text for topic, text in self.departures.items() if topic not in mended]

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
        circuits = Circuits(**settings.pop("circuits", {}))
        sets = {task: located(name) for task, name in circuits.sets.items()}
        circuits = replace(circuits, sets=sets, formats=[*map(located, circuits.formats)])
        bias = settings.pop("bias", {})
        bias |= {key: located(bias[key]) for key in ("template", "cues") if key in bias}
        profile = Profile(path.stem, **settings, circuits=circuits, bias=Bias(**bias))
        templates = {
            find_judge(judge)["name"]: {method: located(name) for method, name in methods.items()}
            for judge, methods in profile.templates.items()
        }
        bases = {find_judge(judge)["name"]: base for judge, base in profile.bases.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise JudgelabError(
            f"The profile {path} is malformed: {error}. Start from {bundled['laptop']}."
        ) from None
    return replace(profile, templates=templates, bases=bases)
