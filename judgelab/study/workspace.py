"""Set up a place to work: `judgelab init`, `lab` and `fetch`; and `pack`, to hand a run back."""

import json
import os
import shutil
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution, version
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from judgelab.corpus.sets import SETS
from judgelab.errors import JudgelabError
from judgelab.judges.devices import hardware
from judgelab.judges.load import PRESETS, fetch_model, find_judge
from judgelab.paths import DATA, ROOT
from judgelab.study.outputs import folder_name, output_file, read_record
from judgelab.study.profiles import Profile, load_profile
from judgelab.study.runs import FILE

_COPIED = ("notebooks/*.ipynb", "docs/*.md", "figures/*.png", "data/**/README.md", "data/**/*.toml")


def init(folder: Path) -> None:
    """A file that is there already is kept."""
    folder = folder.expanduser()
    sources = sorted(path for pattern in _COPIED for path in ROOT.glob(pattern))
    new = {s: t for s in sources if not (t := folder / s.relative_to(ROOT)).exists()}
    try:
        for source, target in new.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    except OSError as error:
        raise JudgelabError(f"Cannot copy to {folder} ({error}). Name another folder.") from None
    kept = (
        f", and kept {len(sources) - len(new)} that were there" if len(new) < len(sources) else ""
    )
    print(f"Copied {len(new)} files{kept}. To open them, run `judgelab lab` in {folder}")


def lab(options: list[str]) -> None:
    """Open the notebooks of the folder that `init` made here or above, or else the package's.

    JupyterLab's root is the folder above them, so that their links reach the manual. Our settings
    save each widget's last figure with its notebook, and open the manual rendered.
    """
    from jupyterlab.labapp import LabApp

    here = Path.cwd()
    root = next(filter(_is_workspace, [here, *here.parents]), ROOT)
    os.environ.setdefault("JUDGELAB_OUT", str((here if root == ROOT else root) / "runs/lab"))
    os.environ.setdefault("JUPYTER_PREFER_ENV_PATH", "1")
    first = min(root.glob("notebooks/*.ipynb"))
    settings = f"--LabApp.app_settings_dir={DATA / 'lab'}"
    LabApp.launch_instance([str(first), f"--ServerApp.root_dir={root}", settings, *options])


def _is_workspace(folder: Path) -> bool:
    return (folder / "data/claims.toml").is_file() and any(folder.glob("notebooks/*.ipynb"))


def fetch(profile: str = "laptop", judge: str | None = None, pairs: str | None = None) -> None:
    """Put the models and public sets under `HF_HOME`. One that fails does not stop the others."""
    from huggingface_hub.constants import HF_HOME

    settings = load_profile(profile)
    failed = []
    for name, download in (_models(settings, judge) | _sets(settings, pairs)).items():
        try:
            download()
            print(f"Fetched {name}", flush=True)
        except JudgelabError as error:
            print(f"Not fetched. {error}", flush=True)
            failed.append(name)
    print(f"Offline, set HF_HUB_OFFLINE=1 and HF_HOME={HF_HOME}")
    if failed:
        raise JudgelabError(f"Not fetched: {', '.join(failed)}. The causes are above.")


def pack(folder: Path) -> Path:
    """Zip what `make publish RUN=` stores. It holds numbers, and no text."""
    command = read_record(folder).get("command") or {}
    # Under a profile with several judges, each has a folder whose command adds only its name.
    judges = (read_record(inner).get("command") or {} for inner in sorted(folder.glob("*")))
    names = [
        each["judge"]
        for each in judges
        if "judge" in each and each == command | {"judge": each["judge"]}
    ]
    folders = [folder, *(folder / folder_name(name) for name in names)]
    estimates = [path for at in folders for path in at.glob(FILE)]
    if not (estimates and command):
        raise JudgelabError(f"{folder} has no estimates. Name a folder that reproduce wrote.")
    source = json.loads(distribution("judgelab").read_text("direct_url.json") or "{}")
    commit = source.get("vcs_info", {}).get("commit_id", "")[:7] or version("judgelab")
    made = {"command": command, "commit": commit, "hardware": hardware()}
    archive = folder / "stored-run.zip"
    with output_file(archive.name, folder) as draft, ZipFile(draft, "w", ZIP_DEFLATED) as zipped:
        zipped.writestr("made.json", json.dumps(made))
        for path in [*estimates, *(path for at in folders for path in at.glob("tables/*.parquet"))]:
            zipped.write(path, path.relative_to(folder))
    print(f"Wrote {archive}")
    return archive


def _models(profile: Profile, judge: str | None) -> dict[str, Callable[[], None]]:
    """The judges, the bases that 06_fine_tuning compares them with, and those of 17 and 18."""
    casts = {"BS": [judge]} if judge else profile.casts
    tuned = [find_judge(name)["name"] for name in casts["BS"]]
    bases = [profile.bases.get(name, PRESETS.get(name, {}).get("base")) for name in tuned]
    names = [*(name for judges in casts.values() for name in judges), *filter(None, bases)]
    names += [] if judge else [profile.known.judge, profile.swap.judge]
    return {model: partial(fetch_model, model) for model in (find_judge(n)["model"] for n in names)}


def _sets(profile: Profile, pairs: str | None) -> dict[str, Callable[[], None]]:
    """Those that the profile or `pairs` names, and that are on the hub."""
    known = {name: entry.stage for name, entry in SETS.items() if entry.hub}
    named = [profile.pairs or "", *profile.circuits.sets.values(), *profile.bias.sets]
    more = [name.strip() for name in (pairs or "").split(",") if name.strip()]
    for name in more:
        if name.lower() not in known and not Path(name).expanduser().exists():
            raise JudgelabError(f"No set {name!r} is on the hub. Use one of {', '.join(known)}.")
    names = (name.strip().lower() for name in [*named, *more])
    return {name: known[name] for name in names if name in known}
