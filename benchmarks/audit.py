"""How often the audit and `compare` raise a false alarm, and how fast a server is asked.

python benchmarks/audit.py [alarms] [equal] [requests] [rows]
"""

import json
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

import pandas as pd

import judgelab as jl

TRIALS = 100


def file_of(count: int) -> str:
    rows = [(f"How many in box {n}?", n + 11, f"It holds {n + 11}.") for n in range(count)]
    pd.DataFrame(rows, columns=["question", "reference", "answer"]).to_csv("a.csv", index=False)
    return "a.csv"


def noisy(seed: int, good: float, bad: float, spread: float) -> jl.Judge:
    rng = Random(seed)

    def grade(row: dict) -> int:
        is_right = f"olds {row['reference']}." in row["answer"]
        return max(1, min(10, round(rng.gauss(good if is_right else bad, spread))))

    return jl.load_judge(grade, scale=(1, 10))


def alarms() -> None:
    """Sound judges, on 16 questions. Under the second, one false text in ten passes by chance."""
    for levels in (9, 2, 1.5), (8, 3.5, 1.5):
        flags = Counter[str]()
        trials = 0
        for seed in range(TRIALS):
            found = jl.audit(
                file_of(16), noisy(seed, *levels), out=f"{levels}{seed}", progress=False
            )
            flags.update(flag.name for flag in found.flags)
            trials += bool(found.flags)
        print(f"Good, bad and noise {levels}: a flag in {trials} of {TRIALS} audits", dict(flags))


def equal() -> None:
    worse = doubted = 0
    for seed in range(TRIALS):
        names = [f"equal{seed}{side}" for side in (0, 1)]
        for side, name in enumerate(names):
            judge = noisy(2 * seed + side, 8, 3.5, 1.5)
            jl.audit(file_of(20), judge, out=name, quick=True, progress=False)
        found = jl.compare(*names)
        worse += bool(found.worse)
        doubted += bool(found.doubt and not found.worse)
    print(f"Of {TRIALS} equal judges on 20 questions, {worse} are worse and {doubted} get no pass")


class Slow(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(0.05)
        data = json.dumps({"choices": [{"message": {"content": "4"}}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_: object) -> None:
        pass


def requests() -> None:
    """A mock on loopback, whose replies take 50 ms. At 16 a time, the floor is 3.1 s."""
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Slow) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        judge = jl.load_judge("mock", base_url=f"http://127.0.0.1:{server.server_port}/v1")
        pairs = [
            jl.Pair(str(n), str(n), f"Box {n}.", "It is full.", "It is not.") for n in range(500)
        ]
        for run in "1,000 requests", "the same again":
            start = time.perf_counter()
            jl.score(judge, pairs, progress=False)
            print(f"{run}: {time.perf_counter() - start:.1f} s")
        server.shutdown()


def rows() -> None:
    for count in 50, 5000:
        start = time.perf_counter()
        jl.audit(file_of(count), noisy(0, 9, 2, 1), out=f"rows{count}", progress=False)
        print(f"A function on {count:,} rows: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["JUDGELAB_CACHE"] = folder
        for part in alarms, equal, requests, rows:
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part()
