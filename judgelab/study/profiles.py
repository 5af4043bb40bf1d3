"""Profiles: TOML files that name judges, their pairs, and the size of each sweep."""

import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path

from judgelab.corpus.load import are_authors_files, load_pairs
from judgelab.corpus.pairs import Pairs
from judgelab.errors import JudgelabError
from judgelab.judges.load import find_judge
from judgelab.paths import DATA
from judgelab.study.runs import folder_name

FOLDER = DATA / "profiles"
SWEEPS = ("score", "last", "edit", "window", "control")
OPTIONAL_SWEEPS = {"heads": 160, "everywhere": 6, "tuning": 80, "dial": 24}
METHODS = ("trace", "lens", "knockout")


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

    def __post_init__(self) -> None:
        if set(self.samples) - set(OPTIONAL_SWEEPS) != set(SWEEPS):
            raise ValueError(
                f"[samples] must give {', '.join(SWEEPS)}, "
                f"and may give {', '.join(OPTIONAL_SWEEPS)}"
            )
        counts = self.documents, self.max_words or 1, self.rounds, self.jobs, *self.samples.values()
        if not all(type(n) is int and n > 0 for n in counts):
            raise ValueError(
                "documents, max_words, rounds, jobs and samples must be whole numbers above 0"
            )
        if not (isinstance(self.screen, bool) and isinstance(self.held_out, bool)):
            raise ValueError("screen and held_out must be true or false")
        if not (isinstance(self.min_gap, int | float) and self.min_gap >= 0):
            raise ValueError("min_gap must be a number from 0 up")
        for texts in (self.judges or None, self.beside, [*self.departures.values()]):
            if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
                raise ValueError(
                    "judge must be a name or a list, beside a list, and departures text"
                )
        if len(set(map(folder_name, self.judges))) < len(self.judges):
            raise ValueError("two judges end in the same name, and would share a folder")
        if any(set(methods) - set(METHODS) for methods in self.templates.values()):
            raise ValueError(f"[templates.<judge>] may give {', '.join(METHODS)}")

    @property
    def judges(self) -> list[str]:
        return [self.judge] if isinstance(self.judge, str) else self.judge

    def departs(self, judges: list[str], source: str | Path | None) -> list[str]:
        """The departures that remain, once the authors' pairs or other prompts are put in."""
        mended = {"pairs"} if are_authors_files(source or self.pairs) else set()
        named = [self.templates.get(judge, {}).get(m, "") for judge in judges for m in METHODS]
        if all(name.lower().endswith(".toml") for name in named):
            mended.add("prompts")
        return [text for topic, text in self.departures.items() if topic not in mended]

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


def load_profile(source: str | Path | Profile) -> Profile:
    """A bundled profile by name, or the user's own by path."""
    if isinstance(source, Profile):
        return source
    bundled = {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}
    path = bundled.get(str(source).strip().lower(), Path(source).expanduser())
    if not path.is_file():
        raise JudgelabError(
            f"Unknown profile {str(source)!r}. Use {', '.join(bundled)} or a TOML file."
        )

    def located(name: str) -> str:
        return str(path.parent / name) if name.lower().endswith(".toml") else name

    try:
        profile = Profile(path.stem, **tomllib.loads(path.read_text(encoding="utf-8-sig")))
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
