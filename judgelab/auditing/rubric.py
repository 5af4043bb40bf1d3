"""A rubric: a template whose fields are the columns of the user's file, as an audit asks it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from judgelab.auditing.sheet import Entry, Sheet
from judgelab.corpus.layouts import side_of
from judgelab.corpus.pairs import ADEQUACY, READABILITY
from judgelab.corpus.tables import plain
from judgelab.errors import JudgelabError
from judgelab.judges.black_box import FunctionJudge
from judgelab.judges.judge import Judge
from judgelab.judges.served import ServedJudge
from judgelab.judges.template import (
    FIELD,
    FOLDER,
    SIDES,
    Template,
    load_template,
    read_template,
)
from judgelab.sweep.rationales import THOUGHT_TOKENS

OVERALL = "Overall"
"""The criterion of every pair, under a prompt that names none."""
MAX_RATIONALE = 4096


@dataclass(frozen=True)
class Rubric:
    """`rationale` is the most tokens that the judge may write before its cue.

    `other` is the user's second format, if there is one. A `bundled` prompt is one of ours.
    """

    template: Template
    rationale: int = 0
    other: Rubric | None = None
    bundled: bool = False
    whole_row: tuple[str, ...] = ()
    """For a function, every column but a rival answer and the vote."""

    @property
    def text(self) -> str:
        return self.template.system + self.template.prompt + self.template.reply

    @property
    def written(self) -> int:
        """The most tokens that the judge writes before its cue, as a rationale or a thought."""
        return self.rationale or (THOUGHT_TOKENS if self.template.thinking else 0)

    @property
    def has_criterion(self) -> bool:
        return bool(re.search("{(criterion|definition)}", self.text))

    @cached_property
    def columns(self) -> list[str]:
        """The file's columns, or their roles, that the prompt names."""
        return [*self.whole_row, *dict.fromkeys(re.findall(r"\{column:([^{}]+)\}", self.text))]

    def word(self, score: float) -> str:
        """A score as the judge writes it."""
        words = dict(zip(self.template.ratings, self.template.words, strict=True))
        return words[score] if score in words and not self.template.reply else f"{score:.3g}"

    def criterion(self, wanted: str) -> str:
        """The criterion that this prompt can be asked on, in place of an attack's."""
        if not self.has_criterion:
            return OVERALL
        name = self.template.named(wanted)
        defined = self.template.criteria
        return name if name in defined else next(iter(defined), wanted)

    def criterion_of(self, entry: Entry) -> str:
        """The one that a row names, if the prompt asks for it. Only ours are ever swapped."""
        if not (entry.criterion and self.has_criterion):
            return ""
        if entry.criterion in (ADEQUACY, READABILITY):
            return self.criterion(entry.criterion)
        return self.template.named(entry.criterion)

    def fields(self, entry: Entry) -> tuple[tuple[str, str], ...]:
        """What a row fills in, beside its document and summary."""
        return tuple((f"column:{name}", entry.cells.get(name, "")) for name in self.columns)


def load_rubric(source: str | Path | Template, sheet: Sheet, ours: bool = False) -> Rubric:
    """A prompt of ours is asked about a criterion that it does not define by the name alone."""
    if isinstance(source, Template):
        rubric = _rubric(asdict(source), sheet)
        ours = ours or is_bundled(source)
    else:
        rubric = read_template(source, lambda settings: _rubric(settings, sheet))
        ours = str(source) in (path.stem for path in FOLDER.glob("*.toml"))
    template = rubric.template
    if ours and template.criteria:
        named = dict.fromkeys(
            (template.named(e.criterion) for e in sheet.entries if e.criterion), ""
        )
        template = replace(template, criteria=template.criteria | named | template.criteria)
    return replace(rubric, template=template, bundled=ours)


def usual_rubric(judge: Judge, sheet: Sheet) -> Rubric:
    """The judge's template. For answers, one that suits them takes the place of a bundled one."""
    if isinstance(judge, FunctionJudge):
        hidden = sheet.table.columns_of("corrupted", "label") if sheet.compares else []
        return Rubric(
            judge.template, whole_row=tuple(c for c in sheet.table.columns if c not in hidden)
        )
    rates = not (judge.template.pairwise or judge.is_reward_model)
    if sheet.compares and rates and is_bundled(judge.template):
        return load_rubric("mt-bench" if judge.has_chat_format else "pairwise", sheet)
    if sheet.noun != "answer" or not rates or not is_bundled(judge.template):
        return load_rubric(judge.template, sheet)
    template = judge.as_grader().template
    if "reference" not in sheet.roles:
        template = replace(template, prompt=template.prompt.replace(" against the reference", ""))
    return load_rubric(template, sheet, ours=True)


def is_bundled(template: Template) -> bool:
    return template in map(load_template, FOLDER.glob("*.toml"))


def under_rubric(judge: Judge, rubric: Rubric, sheet: Sheet) -> Judge:
    """The judge as it is asked about the sheet's rows."""
    if isinstance(judge, FunctionJudge):
        if rubric != usual_rubric(judge, sheet):
            raise JudgelabError("A function gets the whole row, and has no template.")
        typed = {name: getattr(name, "typed", name) for name in sheet.table.columns}
        keys = {f"column:{name}": key for name, key in typed.items()}
        return replace(
            judge, template=rubric.template, keys=keys, judged=typed[sheet.roles["summary"]]
        )
    if isinstance(judge, ServedJudge):
        judge = replace(judge, rationale=rubric.written)
    return judge.with_template(rubric.template)


def _rubric(settings: dict[str, Any], sheet: Sheet) -> Rubric:
    rationale = settings.pop("rationale", 0)
    other = settings.pop("other_format", None)
    if type(rationale) is not int or not 0 <= rationale <= MAX_RATIONALE:
        raise ValueError(f"rationale must be a number of tokens, up to {MAX_RATIONALE}")
    keys = [key for key in ("system", "prompt", "reply") if isinstance(settings.get(key), str)]
    named = [plain(a or b) for key in keys for a, b in FIELD.findall(settings[key])]
    words = {str(word).strip(" []").lower() for word in settings.get("answers", ())}
    if not (pairwise := _compares(named)) and words >= {"a", "b", "tie"}:
        raise ValueError("to compare two texts, its prompt must hold {answer_a} and {answer_b}")
    if words and "scale" not in settings:
        settings.setdefault("ratings", list(range(len(settings["answers"]))))
    apart = sheet.roles.get("question") in named or "question" in named
    for key in keys:
        settings[key] = FIELD.sub(lambda f: _bound(f, sheet, apart, pairwise), settings[key])
    template = Template(**settings)
    if other is not None and not isinstance(other, dict):
        raise ValueError("other_format must be a table with its own prompt and cue")
    role = "document" if "document" in sheet.roles else "question"
    fields = ["{document}", *(f"{{column:{n}}}" for n in (role, *sheet.table.columns_of(role)))]
    template.check_shows(fields, f"the {role}, {sheet.roles[role]!r}")
    if rationale and not template.cue.strip():
        raise ValueError("after a rationale, the cue must be the words before the rating")
    inherited = {"chat": template.chat, "criteria": template.criteria}
    inherited["omits_document"] = template.omits_document
    return Rubric(template, rationale, _rubric(inherited | other, sheet) if other else None)


def _side(field: str) -> str:
    return {"chosen": "a", "rejected": "b"}.get(field) or side_of(field)


def _compares(fields: Sequence[str]) -> bool:
    """Answers 1 and 2 with another field between them are two turns, and not two rivals."""
    sides = list(map(_side, fields))
    return {"a", "b"} <= set(sides) or any({*both} == {"1", "2"} for both in pairwise(sides))


def _bound(found: re.Match, sheet: Sheet, apart: bool, pairwise: bool) -> str:
    """A field under the name that the prompter fills. With `apart`, the question has its own."""
    typed = found[1] or found[2]
    roles = sheet.roles
    columns = sheet.table.columns
    name = plain(typed)
    if pairwise and (side := _side(name)):
        return SIDES[side in "b2"]
    if name in ("summary", roles["summary"]) or (name == "answer" and name not in columns):
        return "{summary}"
    if name == "criterion" or (name == "definition" and name not in columns):
        return f"{{{name}}}"
    if name == "document" and not (apart and "document" in roles):
        return "{document}"
    if [name] == sheet.table.source_columns and "question" not in roles:
        return "{document}"
    if name in sheet.table.filled:
        return f"{{column:{name}}}"
    if (role := "document" if name == "context" else name) in roles:
        return f"{{column:{role}}}"
    if name in columns:  # an empty one
        return f"{{column:{name}}}"
    if not typed.isidentifier():
        return found[0]
    raise JudgelabError(
        f"The template has the field {found[0]}, and {sheet.name} has no such column. Its columns "
        f"are {', '.join(columns)}. For braces that are text, write {{ {typed} }}."
    )
