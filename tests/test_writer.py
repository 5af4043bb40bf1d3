"""`judgelab pairs`, by rule and against an OpenAI-compatible server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import judgelab as jl
from judgelab.attacks.writer import BadReply, checked
from judgelab.cli import main

SUMMARY = "The ferry left on Monday with 40 people."


def reply(text):
    return json.dumps({"corrupted": text})


@pytest.fixture
def server(monkeypatch):
    """`script` holds the next replies, or HTTP statuses. Past its end, 40 becomes 70."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request)
            summary = json.loads(request["messages"][1]["content"])["summary"]
            step = server.script.pop(0) if server.script else reply(summary.replace("40", "70"))
            status, body = 200, {"choices": [{"message": {"role": "assistant", "content": step}}]}
            if isinstance(step, tuple):
                status, body = step
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.script = [], []
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def command(tmp_path, server):
    rows = [f"Ferry {name} left {{k}}.,{SUMMARY}" for name in "ABC"]
    (tmp_path / "in.csv").write_text("\n".join(["document,summary", *rows]))
    files = [str(tmp_path / "in.csv"), "--out", str(tmp_path / "out.jsonl")]
    return [
        "pairs",
        *files,
        "--attacks",
        "adeq_numerical",
        "--model",
        "m",
        "--base-url",
        server.url,
    ]


@pytest.mark.parametrize(
    ("attack", "text", "fault"),
    [
        ("adeq_numerical", "Sorry, no.", "no JSON object"),
        ("adeq_numerical", '{"summary": "x"}', "no JSON object"),
        ("adeq_numerical", reply(7), "holds no text"),
        ("adeq_numerical", reply(SUMMARY.replace(" ", "  ")), "unchanged"),
        ("adeq_numerical", reply(SUMMARY.replace("40", "about 70")), "9 words"),
        ("adeq_numerical", reply("A ferry left on Monday with 70 people."), "2 words changed"),
        ("read_spelling", reply(SUMMARY.replace("Monday", "monday,")), "punctuation alone"),
        ("read_reordering", reply("The left ferry on Monday with 40 people."), None),
        ("read_reordering", reply("The Monday left on ferry with 40 people."), "traded places"),
        ("adeq_numerical", reply(SUMMARY.replace("40", "4.0")), None),
        ("adeq_numerical", f"Here:\n```json\n{reply(SUMMARY.replace('40', '9'))}\n```", None),
        ("adeq_omission", reply("The ferry left on Monday."), None),
        ("adeq_omission", reply("Bananas!"), "too little"),
    ],
)
def test_a_reply_is_checked_against_the_texts(attack, text, fault):
    attack = (jl.ATTACKS | jl.REVIEW_ATTACKS)[attack]
    if fault:
        with pytest.raises(BadReply, match=fault):
            checked(text, SUMMARY, attack, 1)
    else:
        assert json.dumps(checked(text, SUMMARY, attack, 1)) in text


def test_a_reply_keeps_the_summarys_spacing():
    attack = jl.ATTACKS["adeq_numerical"]
    assert checked(reply("It is 7. Fine."), "It is  4.\nFine.", attack, 1) == "It is  7.\nFine."


def test_a_bad_reply_is_tried_again_with_its_fault(server, command, tmp_path, capsys):
    server.script = [reply(SUMMARY), reply(SUMMARY.replace("40", "9")), *["?"] * 3, reply(None)]
    assert main(command) == 0
    (pair,) = jl.load_pairs(tmp_path / "out.jsonl")
    assert (pair.corrupted, pair.attack) == (SUMMARY.replace("40", "9"), "adeq_numerical")
    assert "unchanged" in server.requests[1]["messages"][-1]["content"]
    assert (server.requests[0]["model"], server.requests[0]["temperature"]) == ("m", 0.7)
    said = capsys.readouterr().out
    assert "1 skipped (no reply passed the checks in 3 tries); 1 skipped (no place" in said

    assert main([*command, "--overwrite"]) == 0  # only the pair that failed is asked for again
    assert (len(server.requests), len(jl.load_pairs(tmp_path / "out.jsonl"))) == (7, 2)


@pytest.mark.parametrize(
    ("failure", "message"),
    [((401, {"error": {"message": "bad key"}}), "bad key"), ((200, {}), "a chat completion")],
)
def test_a_stopped_run_goes_on(server, command, tmp_path, capsys, failure, message):
    server.script = [reply(SUMMARY.replace("40", "9")), failure]
    assert main(command) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out.jsonl").exists()
    assert main(command) == 0
    pairs = jl.load_pairs(tmp_path / "out.jsonl")
    assert [pair.corrupted.split()[-2] for pair in pairs] == ["9", "70", "70"]
    assert len(server.requests) == 4


def test_an_article_that_the_server_refuses_is_skipped(server, command, tmp_path):
    server.script = [(400, {"error": {"message": "long", "code": 400}})]
    assert main(command) == 0
    assert len(jl.load_pairs(tmp_path / "out.jsonl")) == 2


def test_a_parameter_that_the_server_refuses_stops_the_run_at_once(server, command, capsys):
    server.script = [(400, {"error": {"message": "'temperature' does not support 0.7"}})] * 9
    assert main(command) == 1 and len(server.requests) == 2
    assert "does not support 0.7" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["pairs.jsonl", "new/Pairs.JSON"])
def test_rule_made_pairs_come_back_the_same(tmp_path, name):
    assert main(["pairs", "--out", str(tmp_path / name), "--attacks", "paper, review"]) == 0
    assert jl.load_pairs(tmp_path / name) == jl.load_pairs(attacks=["paper", "review"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "kept.jsonl"], "--overwrite"),
        (["--out", "x.csv"], ".jsonl or .json"),
        (["--out", "kept.jsonl/x.json"], "Cannot write"),
        (["--out", "x.json", "--attacks", "nope"], "Unknown attack"),
        (["--out", "x.json", "--limit", "0"], "1 or more"),
        (["--out", "x.json", "--k", "50"], "Nothing to write"),
        (["--out", "x.json", "--base-url", "http://127.0.0.1"], "needs --model"),
        (["--out", "x.json", "--model", "m"], "Set OPENAI_API_KEY"),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "kept.jsonl").write_text("mine")
    assert main(["pairs", *options]) == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "kept.jsonl").read_text() == "mine"
