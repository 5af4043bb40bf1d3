"""What an audit read, and what is doubtful about its figures."""

from judgelab.auditing.audit import Audit
from judgelab.auditing.trials import ERROR, UNEDITED
from judgelab.corpus.pairs import HARMLESS
from judgelab.methods.bootstrap import share
from judgelab.study.prose import counted


def used_columns(audit: Audit) -> dict[str, str]:
    """What each column serves as. One that a judge should read counts if the prompt has it."""
    sheet = audit.sheet
    rubric = audit.rubric
    table = audit.sheet.table
    used = table.columns_of("summary", "corrupted", "id", "label", "turn")
    used += table.columns_of("attack") if "corrupted" in table.roles else []
    used += table.columns_of("criterion") if rubric.has_criterion else []
    used += table.source_columns if "{document}" in rubric.text else []
    for field in rubric.columns:
        used += [field] if field in table.filled else table.columns_of(field)
    roles = {name: f"the {role}" for role in table.parts for name in table.parts[role]}
    roles[table.roles["summary"]] = f"the {sheet.noun}"
    if sheet.compares:
        roles[table.roles["summary"]] = "one answer"
        roles[table.roles["corrupted"]] = "the other"
    return {name: roles.get(name, "a field") for name in table.columns if name in used}


def unused_columns(audit: Audit) -> list[str]:
    used = used_columns(audit)
    return [name for name in audit.sheet.table.filled if name not in used]


def scope(audit: Audit) -> str:
    later = ", and more lie past the limit" if audit.sheet.goes_on else ""
    used = ", ".join(f"{name} as {role}" for name, role in used_columns(audit).items())
    return (
        f"Rows audited: {len(audit.entries):,}{later}. Columns used: {used}. "
        f"Columns not used: {', '.join(unused_columns(audit)) or 'none'}."
    )


def cautions(audit: Audit) -> list[str]:
    """What is doubtful in the prompt."""
    judge = audit.judge
    found = []
    if judge.has_weights and judge.has_chat_format and not judge.template.chat:
        found.append("The judge has a chat format. To use it, put chat = true in the template.")
    if unknown := [name for name, text in judge.template.criteria.items() if not text]:
        found.append(f"The prompt has no definition of {unknown[0]!r}, and gives its name alone.")
    return found


def warnings(audit: Audit) -> list[str]:
    """With what is doubtful in the scores."""
    errors = audit.of(ERROR)
    found = []
    if unread := audit.facts.get("unread"):
        found.append(
            f"{sum(unread.values()):,} of {counted(audit.facts['replies'], 'reply')} hold no "
            f"score, and count in no figure: {max(unread, key=unread.get)[:100]!r}."
        )
    if (low := (audit.of(ERROR, UNEDITED).rating_mass < 0.5).mean()) > 0.05:
        found.append(
            f"In {low:.0%} of the prompts, under half of the probability falls on the answer "
            "tokens. The judge would rather write something else, so these ratings may not be "
            "those that you see in use. Check the template's cue."
        )
    if audit.kind == "rating" and share(errors, errors.corrupt > errors.clean).low > 0.6:
        found.append("Errors raise the rating. List the template's answers from worst to best.")
    if not audit.has_pass_mark and audit.of(HARMLESS).empty:
        found.append(
            "There is no harmless edit to measure a drop against, so any drop counts as detected. "
            "Add --pass-at, or rows with a corrupted column whose attack is harmless."
        )
    if cut := sum(not done for done in audit.ended.values()):
        found.append(
            f"In {cut:,} of {counted(len(audit.ended), 'rationale')}, the judge did not come to "
            "the cue, so we added it. Check the cue, or give the rationale more tokens."
        )
    return found + cautions(audit)
