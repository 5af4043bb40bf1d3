"""Do false texts pass, and do good ones fail?"""

import math

import pandas as pd

from judgelab.auditing.audit import Audit
from judgelab.auditing.records import FAILS, FALSE_ALARM, NO_SCORE, PASSES, RATED_LOW
from judgelab.auditing.sections.section import MATTERS, WORST, Flag, Section, matters, out_of
from judgelab.auditing.trials import ERROR, UNEDITED
from judgelab.corpus.pairs import HARMLESS
from judgelab.methods.bootstrap import Estimate, accuracy, auc, mean, recompute, share
from judgelab.methods.score import AT_FLOOR, DETECTED, MISSED
from judgelab.study.prose import counted

LABELLED_BAD = "labelled bad"
NOT_ENGLISH = "not in English"
NO_ERROR = "with no place for an error"
ALREADY_LOW = "that the judge fails before any edit"


def errors(audit: Audit) -> Section:
    rows = audit.of(ERROR)
    texts = audit.of(UNEDITED)
    tested = rows[rows.outcome.isin([DETECTED, MISSED])]
    false = tested[~tested.slip]
    slips = tested[tested.slip]
    texts = texts.sort_values("outcome", kind="stable").drop_duplicates(["document", "summary"])
    texts = texts if audit.has_pass_mark else texts[:0]
    is_bad = texts.row.isin(audit.labels.bad)
    shares = {
        "false_texts_pass": (false, MISSED, "passes", "false text"),
        "labelled_bad_pass": (texts[is_bad], PASSES, "passes", "labelled bad text"),
        "good_texts_fail": (texts[~is_bad], FAILS, "fails", "good text"),
        "slips_missed": (slips, MISSED, "takes nothing off for", "language slip"),
    }
    figures: dict = {"pass_at": audit.pass_at, "detection": _detection(rows)}
    told = []
    flags = []
    for name, (part, outcome, verb, noun) in shares.items():
        figures[name] = share(part, hits := part.outcome == outcome)
        if len(part):
            told.append(f"{verb} {out_of(hits, noun, figures[name])}")
        if matters(figures[name]) and name != "slips_missed":
            example = part[hits].sort_values("corrupt", ascending=outcome == FAILS).iloc[0]
            advice = _advice(audit, name, rows)
            flags.append(Flag(name, figures[name].value, f"It {told[-1]}.", advice, example))
    names = dict.fromkeys([*(attack.name for attack in audit.editor.attacks), *rows.attack])
    figures["attacks"] = [_of_attack(audit, name, rows[rows.attack == name]) for name in names]
    untested = rows_not_tested(audit, tested)
    figures |= {"harmless": _harmless(audit.of(HARMLESS)), "auc": _separation(audit)}
    figures["rows_tested"] = len(audit.entries) - sum(map(len, untested.values()))
    figures["rows_not_tested"] = untested
    figures["rows_at_lowest"] = texts.row[texts.clean_emitted == audit.judge.ratings[0]].nunique()
    flags += _blind_spots(false, flags) + _false_alarms(audit, figures["harmless"]["rate"])
    listed = " and ".join(filter(None, [", ".join(told[:-1]), *told[-1:]]))
    sentences = [f"{audit.judge.name} {listed or 'could not be tested on any text'}."]
    sentences += [on_untested(untested, len(audit.problems)), *_on_details(audit, figures)]
    worst = tested[tested.outcome == MISSED].sort_values(
        ["slip", "corrupt"], ascending=[True, False]
    )
    return Section(
        "errors", figures, sentences, flags, {"worst": worst.drop_duplicates("row")[:WORST]}
    )


def _detection(rows: pd.DataFrame) -> dict:
    tested = rows[rows.outcome.isin([DETECTED, MISSED])]
    return {
        "pairs": len(rows),
        "at_lowest": int((rows.outcome == AT_FLOOR).sum()),
        "rated_low": int((rows.outcome == RATED_LOW).sum()),
        "tested": len(tested),
        "dropped": int((tested.outcome == DETECTED).sum()),
        "rate": share(tested, tested.outcome == DETECTED),
        "expected_clean": float(tested.clean.mean()),
        "expected_change": mean(tested, tested.corrupt - tested.clean),
    }


def _of_attack(audit: Audit, name: str, rows: pd.DataFrame) -> dict:
    """`coverage` is the share of the good texts in which it found a place."""
    texts = {(entry.document, entry.summary) for entry in audit.good}
    coverage = len(rows.drop_duplicates(["document", "summary"])) / max(1, len(texts))
    return {"attack": name, "coverage": coverage, "slip": bool(rows.slip.any())} | _detection(rows)


def _harmless(rows: pd.DataFrame) -> dict:
    """An edit that is asked on two criteria counts once."""
    edit = ["document", "summary", "corrupted"]
    moved = rows[rows.clean_emitted != rows.corrupt_emitted].drop_duplicates(edit)
    rows = rows.sort_values("outcome", kind="stable").drop_duplicates(edit)
    return {
        "tested": len(rows),
        "false_alarms": int((rows.outcome == FALSE_ALARM).sum()),
        "rate": share(rows, rows.outcome == FALSE_ALARM),
        "moved": len(moved),
        "dropped": int((moved.corrupt_emitted < moved.clean_emitted).sum()),
        "expected_change": mean(rows, rows.corrupt - rows.clean),
    }


def _separation(audit: Audit) -> Estimate:
    """The chance that an error lowers the expected score more than a harmless edit does."""
    rows = audit.of(ERROR, HARMLESS)
    is_error = (rows.kind == ERROR).to_numpy()
    fall = (rows.clean - rows.corrupt).to_numpy()
    return Estimate(recompute(rows, lambda drawn: auc(is_error[drawn], fall[drawn])))


def _advice(audit: Audit, name: str, rows: pd.DataFrame) -> str:
    if name == "good_texts_fail":
        return (
            "Read the texts that it fails. If they are good, lower --pass-at or soften the prompt."
        )
    missed = rows[(rows.outcome == MISSED) & ~rows.slip]
    lowered = (missed.corrupt_emitted < missed.clean_emitted).mean()
    if lowered > 0.5 and audit.has_pass_mark:
        return (
            f"It takes something off for {lowered:.0%} of the false texts that pass, but too "
            "little. Try a higher --pass-at, and see that the good texts still pass."
        )
    return (
        "Read the worst misses. If they are real, name such errors in the prompt, give the judge a "
        "reference, or use a stronger one."
    )


def _blind_spots(false: pd.DataFrame, flags: list[Flag]) -> list[Flag]:
    """Kinds of error that mostly pass, where false texts as a whole do not."""
    found = []
    for name, rows in false.groupby("attack"):
        passing = share(rows, hits := rows.outcome == MISSED)
        if passing.low > 0.5 and not any(flag.name == "false_texts_pass" for flag in flags):
            text = f"Under {name}, it passes {out_of(hits, 'false text', passing)}."
            advice = "Read its misses. If they are real, name that kind of error in the prompt."
            found.append(Flag(str(name), MATTERS, text, advice, rows[hits].iloc[0]))
    return found


def _false_alarms(audit: Audit, rate: Estimate) -> list[Flag]:
    if not matters(rate):
        return []
    text = f"A harmless edit turns a pass into a fail, or back, in {rate} of cases."
    advice = (
        "Its scores lie close to the pass mark. Trust means over many texts, and not one verdict."
    )
    example = audit.rows[audit.rows.outcome == FALSE_ALARM].iloc[0]
    return [Flag("false_alarms", rate.value, text, advice, example)]


def rows_not_tested(audit: Audit, tested: pd.DataFrame | None = None) -> dict[str, list[int]]:
    """The rows of which no error counts, by cause. Before any score, those that have no error."""
    attacked = {(trial.document, trial.summary) for trial in audit.errors}
    counted_texts = attacked
    scored = attacked
    if tested is not None:
        counted_texts, scored = (
            set(zip(t.document, t.summary, strict=True)) for t in (tested, audit.of(ERROR))
        )
    found: dict[str, list[int]] = {}
    for entry in audit.entries:
        text = entry.document, entry.summary
        if entry.number in audit.labels.bad:
            cause = LABELLED_BAD
        elif text in counted_texts:
            continue
        elif text in attacked:
            cause = ALREADY_LOW if text in scored else f"with {NO_SCORE}"
        elif all(audit.editor.suits(attack, entry) for attack in audit.editor.attacks):
            cause = NO_ERROR
        else:
            cause = NOT_ENGLISH
        found.setdefault(cause, []).append(entry.number)
    return found


def on_untested(untested: dict[str, list[int]], unread: int) -> str:
    parts = [
        f"{counted(len(rows), 'row')} {cause} ({', '.join(map(str, rows[:10]))}"
        f"{', ...' if len(rows) > 10 else ''})"
        for cause, rows in untested.items()
    ]
    if unread:
        parts.append(f"{counted(unread, 'row')} that could not be audited")
    told = f"No error was tested in {'; '.join(parts)}." if parts else ""
    if {NOT_ENGLISH, NO_ERROR} & set(untested):
        told += " The attacks are rules for English. Bring your own errors in a column named "
        told += "corrupted, or name it with --corrupted-column."
    return told


def _on_details(audit: Audit, figures: dict) -> list[str]:
    told = []
    if audit.sheet.compares:
        told.append(
            f"It rates the better answer above the worse in {accuracy(audit.of(ERROR))} of rows."
        )
    ranked = sorted(
        (row for row in figures["attacks"] if row["tested"]), key=lambda r: r["rate"].value
    )
    if ranked and ranked[0]["rate"].value < ranked[-1]["rate"].value:
        worst, best = (
            f"{r['attack']} ({r['dropped']} of {r['tested']})" for r in (ranked[0], ranked[-1])
        )
        told.append(f"It catches fewest errors of {worst}, and most of {best}.")
    if not math.isnan(figures["auc"].value):
        told.append(
            "The fall in its score tells errors from harmless edits with an AUC of "
            f"{figures['auc']}, where 0.5 is chance."
        )
    return told
