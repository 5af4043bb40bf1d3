"""Answer formats: templates that can ask about any task."""

from dataclasses import replace
from pathlib import Path

from judgelab.corpus.tasks import TASKS
from judgelab.errors import JudgelabError
from judgelab.judges.template import Template, load_template
from judgelab.paths import DATA

FOLDER = DATA / "formats"


def load_format(source: str | Path | Template, chat: bool) -> Template:
    """A bundled format by name, or the user's own by path, with the tasks as its criteria.

    Its cue starts the reply of a `chat` model, and else a new line.
    """
    form = load_template(source, FOLDER)
    if form.examples and not chat:
        raise JudgelabError("A format with examples needs a chat judge. Put them in its prompt.")
    criteria = {name: task["definition"] for name, task in TASKS.items()} | form.criteria
    return replace(form, criteria=criteria, chat=chat, cue="\n" * (not chat) + form.cue)
