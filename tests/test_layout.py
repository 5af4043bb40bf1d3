"""A folder imports only from the folders before it, and heavy libraries load late."""

import re
import subprocess
import sys
from pathlib import Path

import judgelab

ORDER = ["corpus", "judges", "engine", "store", "methods", "study", "views"]


def test_folders_import_only_from_earlier_ones():
    for place, folder in enumerate(ORDER):
        for path in (Path(judgelab.__file__).parent / folder).glob("*.py"):
            used = set(re.findall(r"from judgelab\.?(\w*)", path.read_text(encoding="utf-8")))
            assert used <= {"errors", "files", "paths", *ORDER[: place + 1]}, path


def test_transformer_lens_is_imported_only_for_the_hooks_engine():
    script = """
import sys, judgelab as jl
jl.score(jl.load_judge("tiny"), jl.load_pairs()[0])
print("transformer_lens" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
