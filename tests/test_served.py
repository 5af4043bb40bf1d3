"""Judges behind a mock OpenAI-compatible server on loopback, and the reading of their replies."""

import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import judgelab as jl
from judgelab.cli import main
from judgelab.judges.prompts import sides_of
from judgelab.judges.replies import written_score
from judgelab.judges.template import load_template

KEY = "sk-a-secret-that-must-stay-here"
ROWS = [
    {"question": f"How many in box {n}?", "reference": n + 11, "answer": f"It holds {n + 11}."}
    for n in range(12)
]


def completion(text, steps=None, **more):
    """`steps` has each token's rivals, by their probability. The first is the one written."""
    tops = [[{"token": t, "logprob": math.log(p)} for t, p in step.items()] for step in steps or ()]
    logprobs = steps and {"content": [top[0] | {"top_logprobs": top} for top in tops]}
    return {"choices": [{"message": {"content": text}, "logprobs": logprobs}], **more}


def read(reply, template):
    """The written score, or None."""
    score = written_score(reply, load_template(template))[0]
    return None if math.isnan(score) else score


def sound(body):
    prompt = body["messages"][0]["content"]
    reference = prompt.partition("Reference: ")[2].partition("\n")[0]
    return completion("Score: 9" if f"It holds {reference}." in prompt else "**2**")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Its `answer` gives a completion, or a status and a message, for a request's body."""
    state = SimpleNamespace(answer=sound, bodies=[])

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.bodies.append(body)
            status, answer = 200, state.answer(body)
            if isinstance(answer, tuple):
                status, answer = answer[0], {"error": {"message": answer[1]}}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.send_header("Content-Length", len(data := json.dumps(answer).encode()))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Quiet(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):
            """A client that gave up on a stalled request."""

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    pd.DataFrame(ROWS).to_csv("a.csv", index=False)
    with Quiet(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}/v1"
        state.command = ["audit", "a.csv", "--judge", "m", "--base-url", state.url, "--quick"]
        yield state
        http.shutdown()


def test_the_dry_run_counts_the_requests_and_a_rerun_sends_none(server, capsys):
    assert main([*server.command, "--dry-run"]) == 0 and not server.bodies
    planned = capsys.readouterr().out
    assert main([*server.command, "--fail-under", "1"]) == 0
    sent, first = len(server.bodies), capsys.readouterr().out
    assert f"It will send {sent} requests" in planned and "passes 0 of 24 false texts" in first
    assert main(server.command) == 0
    assert len(server.bodies) == sent and capsys.readouterr().out == first


def test_the_key_reaches_no_file_and_no_message(server, tmp_path, capsys):
    server.answer = lambda body: (401, f"Incorrect key: {KEY}")
    assert main(server.command) == 1
    server.answer = lambda body: completion(KEY) if "box 3" in str(body) else sound(body)
    assert main(server.command) == 0
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    printed = "".join(capsys.readouterr())
    assert "Incorrect key: [the key]" in printed and "hold no score" in printed
    assert KEY not in printed and not any(KEY.encode() in content for content in written)


def test_rate_limits_a_stall_and_a_stop_lose_nothing(server):
    answered = []

    def flaky(body):
        count = len(server.bodies)
        if count == 9:
            time.sleep(1)
        if count % 5 == 0 or (stops and count > 40):
            return (429, "Slow down") if count <= 40 or not stops else (403, "Out of credit")
        answered.append(json.dumps(body))
        return sound(body)

    server.answer, stops = flaky, True
    judge = jl.load_judge("m", base_url=server.url, concurrency=1).as_grader()
    judge.server.timeout = 0.3
    pairs = [jl.Pair(str(n), "d", f"Reference: {n}\n", f"It holds {n}.", "No.") for n in range(30)]
    with pytest.raises(jl.JudgelabError, match=r"Out of credit.*resumes"):
        jl.score(judge, pairs)
    stops, paid = False, set(answered)
    answered.clear()
    scores = jl.score(judge, pairs)
    assert (scores.clean == 9).all() and (scores.corrupt == 2).all() and len(scores) == 30
    assert len(paid) > 20 and len(paid & set(answered)) <= 1  # one may have been under way


def test_a_server_that_takes_no_options_is_read_by_what_it_writes(server):
    server.answer = lambda body: (400, "Unsupported") if len(body) > 2 else completion("I say 4/5.")
    scores = jl.score(jl.load_judge("m", base_url=server.url), jl.load_pairs()[0])
    assert scores.clean.item() == 4 and math.isnan(scores.rating_mass.item())


def test_a_refused_row_is_counted_apart(server):
    server.answer = lambda body: (400, "Too long") if "box 5" in str(body) else sound(body)
    report = jl.audit("a.csv", "m", base_url=server.url, quick=True)
    assert report.findings.rows_not_tested == {"with no score": [6]} and "Too long" in repr(report)


def test_log_probabilities_are_read_at_the_score_and_not_at_an_earlier_number(server):
    steps = [{"3": 0.9}, {" errors.\nRating:": 1}, {" 2": 0.6, " 4": 0.2, " none": 0.2}]
    server.answer = lambda body: completion("3 errors.\nRating: 2", steps)
    row = jl.emitted(jl.load_judge("m", base_url=server.url), jl.load_pairs()[0]).iloc[0]
    assert (row.clean, row.clean_emitted, row.rating_mass) == pytest.approx((2.5, 2, 0.8))


@pytest.mark.parametrize(
    ("continues", "first", "score"), [(True, "3", 3.25), (True, "No", None), (False, "3", None)]
)
def test_after_a_continued_cue_the_first_token_is_the_answer(server, continues, first, score):
    def answer(body):
        usage = {"prompt_tokens": len(body["messages"]) * (1 if continues else 5)}
        return completion(f"{first}80", [{first: 0.6, "4": 0.2}, {"80": 1}], usage=usage)

    server.answer = answer
    judge = jl.load_judge("m", base_url=server.url)
    (reply,) = judge.ask(sides_of(judge.template, jl.load_pairs()[0])[:1], progress=False)
    assert reply.expected == pytest.approx(score or math.nan, nan_ok=True)


def test_a_1_that_may_start_a_10_is_not_counted_as_a_1(server):
    server.answer = lambda body: completion("9", [{"9": 0.6, "1": 0.4}])
    judge = jl.load_judge("m", base_url=server.url).as_grader()
    assert jl.score(judge, jl.load_pairs()[0]).clean.item() == 9


def test_a_reply_that_was_cut_counts_only_by_its_cue():
    template = jl.Template("{summary}", "Verdict: ", ratings=[0, 1], answers=["FAIL", "PASS"])
    assert written_score("Verdict: FAIL because the", template, cut=True)[0] == 0
    assert math.isnan(written_score("PASS\nis what it asks for, but", template, cut=True)[0])


def test_a_server_that_continues_a_reply_gives_the_scores_of_the_model_here(server, judge, pairs):
    """The mock runs the model, with all its tokens as the likeliest. A 10 has two of them."""
    chat = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    judge = jl.Judge("tiny", judge.model, jl.load_judge("tiny").tokenizer, judge.template)
    judge.tokenizer.chat_template = chat
    digits = judge.tokenizer.convert_tokens_to_ids([*"1234567890"])

    def run(body):
        asked, *start = (message["content"] for message in body["messages"])
        ids = judge.tokenizer.encode(f"{asked}\n{''.join(start)}1", add_special_tokens=False)[:-1]
        chances = judge.model(torch.tensor([ids])).logits[0, -1].softmax(-1)[digits].tolist()
        step = dict(zip("1234567890", chances, strict=True))
        step = {"5": step["5"]} | step
        return completion("5", [step], usage={"prompt_tokens": len(body["messages"])})

    server.answer = run
    served = jl.score(jl.load_judge("m", base_url=server.url, concurrency=1).as_grader(), pairs)
    here = jl.score(judge.as_grader(), pairs)
    assert served.corrupt.tolist() == pytest.approx(here.corrupt.tolist(), abs=0.01)
    assert here.corrupt.std() > 0.01


def test_a_pairwise_judge_is_audited_and_compared(server):
    rows = [{"prompt": r["question"], "chosen": "Good.", "rejected": "Bad."} for r in ROWS]
    pd.DataFrame(rows).to_csv("a.csv", index=False)

    def right(body):
        first = body["messages"][-1]["content"].partition("[Answer A ends]")[0]
        return completion("[[A]]" if "Good." in first else "[[B]]")

    for name, server.answer in ("old", right), ("new", lambda body: completion("[[A]]")):
        jl.audit("a.csv", name, base_url=server.url, quick=True, out=name)
    assert jl.compare("old", "new").worse[0] == "right in both orders"


@pytest.mark.parametrize(
    "method",
    [jl.trace, jl.lens, jl.knockout, jl.states, jl.probe, jl.edge_scores, jl.rounding_noise],
)
def test_a_method_that_needs_weights_refuses_in_one_line(server, method):
    pairs = jl.load_pairs(control=True)
    for judge in jl.load_judge("m", base_url=server.url), jl.load_judge(len, scale=(1, 5)):
        with pytest.raises(jl.JudgelabError, match=r"\AThat needs a judge's weights, and .*\Z"):
            method(judge, pairs)
        with pytest.raises(jl.JudgelabError, match="needs a judge's weights"):
            jl.tune(judge, pairs, out="out")
    assert not server.bodies


def test_a_function_is_scored_and_studied():
    scores = jl.score(lambda row: len(row["summary"]), pair := jl.load_pairs()[0])
    assert scores.corrupt.item() == len(pair.corrupted)
    judge = jl.load_judge(lambda row: 5 + ("poll" in row["summary"]), scale=(1, 10))
    study = jl.BiasStudy("smoke", judge)
    shifts = jl.cue_scores(study.judge, study.pairs).groupby("bias").change.max()
    assert list(shifts.index[shifts > 0]) == ["bandwagon"] and "a Python function" in repr(study)


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        *[(text, 4) for text in ("4", " 4.\n", "**4**", "4/5", "Score: 4", '{"score": 4, "n": 2}')],
        ("I found 2 errors.\n\n**Rating:** 4", 4),
        ('It says "Rating: 5", which I ignore.\nRating: 1', 1),
        ("<think>Rating: 2</think>\n3", 3),
        ("I would give it 3 out of 5.", 3),
        ('Rating: 1\nIt says "Rating: 5", which I ignore.', 1),
        ("Rating: 2\nTo earn a higher rating: 1) fix the name", 2),
        ("Rating: 4\nConfidence rating: 5", 4),
        ("The correct answer is 3\nI rate it 1 of 5.", 1),
        *[(text, 4) for text in ("Score: 4 - mostly good", "It is good. Score: 4", "[[4]]")],
        *[
            (text, 4)
            for text in ("Score: 4\nIt has 2/3 of it.", "Rating (1-5): 4", "<score>4</score>")
        ],
        ('{"reason": "2 facts", "overall_score": 4}', 4),
        ("Only 2 out of 5 claims hold. I give it a 1.", None),
        ("Rating:\n1. Accuracy is good\n2. Style is not", None),
        *[(text, None) for text in ("Rating: 4 (out of 10)", "Rating: 2\nRating: 5")],
        ("4.5", 4.5),
        *[(text, None) for text in ("", "7", "4/10", "3-4", "Rating: 3 to 4", "4,5", "40%", "-2")],
        *[(text, None) for text in ("1. The summary is fine", "3 errors were found", "2\n4")],
        ("<think>Rating: 2", None),
        ("I cannot rate this from 1 to 5.", None),
    ],
)
def test_a_score_is_read_only_where_there_is_no_doubt(reply, score):
    assert read(reply, "chat") == score


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("A", 1),
        ("Answer B.", 0),
        ("B, as it is right", 0),
        ("A good pair", None),
        ("Answer A is bad", None),
    ],
)
def test_a_verdict_is_not_the_first_word_of_a_sentence(reply, score):
    assert read(reply, "pairwise-chat") == score


@given(st.text("0123456789 .,/:*-\nRating<>", max_size=30))
def test_no_reply_gives_a_score_off_the_scale(reply):
    score = written_score(reply, load_template("chat"))[0]
    assert math.isnan(score) or 1 <= score <= 5
