"""How fast the widgets answer on pocket, from a key press to new pixels in Chromium.

python benchmarks/widgets.py
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from test_widgets import ACTIONS, jupyterlab, seconds_to_redraw

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JUDGELAB_CACHE"] = f"{folder}/store"  # so that no edit was traced before
        with jupyterlab(Path(folder), "laptop") as run:
            for notebook, actions in ACTIONS.items():
                widget = run(notebook)
                for action, name in actions:
                    times = [seconds_to_redraw(widget, action, name) for _ in range(5)]
                    median = statistics.median(times)
                    worst = max(times)
                    print(f"{notebook}, {name}: median {median:.2f} s, slowest {worst:.2f} s")
