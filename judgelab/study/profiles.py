"""Profiles: TOML files that name judges, their pairs, and the size of each sweep."""

import tomllib
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import StrictBool, with_config

from judgelab.bias.settings import Bias
from judgelab.circuits.settings import Circuits
from judgelab.corpus.load import are_authors_files, load_pairs
from judgelab.corpus.pairs import Pairs, digest
from judgelab.corpus.tables import SUFFIXES
from judgelab.errors import JudgelabError
from judgelab.files import Amount, Count, Names, listed, validated
from judgelab.judges.devices import find_dtype
from judgelab.judges.judge import Judge
from judgelab.judges.load import find_judge, load_judge
from judgelab.paths import DATA
from judgelab.study.outputs import folder_name

FOLDER = DATA / "profiles"
SWEEPS = ("score", "last", "edit", "window", "control")
OPTIONAL_SWEEPS = {"heads": 160, "tuning": 80, "dial": 24, "gradient": 48, "everywhere": 6}
"""No bundled notebook draws the last two."""
METHODS = ("trace", "lens", "knockout")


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

    judge: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    template: str | None = None
    pairs: Count = 80


@with_config(extra="forbid")
@dataclass(frozen=True)
class Profile:
    """`samples` gives each sweep its number of pairs.

    They come from `documents` documents, or from more if those have too few for "last".
    """

    name: str
    judge: str | list[str]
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
    min_gap: Amount = 0.05
    confirmation: StrictBool = False
    skip: Names = field(default_factory=list)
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
        return listed(self.judge)

    @property
    def casts(self) -> dict[str, list[str]]:
        """Each paper's judges, by the letters of its claims."""
        named = {"BS": self.judge, "JC": self.circuits.judge, "UJ": self.bias.judge}
        return {paper: listed(judges) or self.judges for paper, judges in named.items()}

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
        pairs = load_pairs(
            source or self.pairs,
            rounds=self.rounds,
            control=True,
            data=data,
            held_out=self.held_out,
            max_words=self.max_words,
        )
        if source or not self.confirmation:
            return pairs
        set_aside = tomllib.loads((DATA / "corpus/confirmation.toml").read_text(encoding="utf-8"))
        texts = set(set_aside.get(self.pairs or "", {}).values())
        return pairs.where(lambda pair: digest(pair.document) in texts)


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
