"""One model on an OpenAI-compatible server, through the official client, which does the retries."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from judgelab.errors import JudgelabError

Messages = list[dict[str, str]]
_OPTIONS: tuple[dict[str, Any], ...] = (
    {"temperature": 0, "logprobs": True, "top_logprobs": 20},
    {"temperature": 0},
    {},  # reasoning models take no temperature, and no limit under the name max_tokens
)
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


class Refused(Exception):
    """The server will not take this request, such as one that is too long."""


@dataclass(repr=False)
class Server:
    """The key comes from `OPENAI_API_KEY`, and is blanked in all that the server sends back."""

    model: str
    base_url: str
    concurrency: int = 16
    timeout: float = 120
    retries: int = 6
    options: dict[str, Any] | None = field(default=None, init=False)
    """The most that it takes, once it has been explored."""
    continues: bool = field(default=False, init=False)
    """Whether it goes on with a reply that we start."""

    def __post_init__(self) -> None:
        if urlsplit(self.base_url).scheme not in ("http", "https") or not self.host:
            raise JudgelabError(
                "Give the server's address whole, such as http://localhost:8000/v1."
            )
        if self.concurrency < 1:
            raise JudgelabError(f"Allow 1 request at a time or more, not {self.concurrency}.")

    @property
    def host(self) -> str:
        """Without the path or a password, either of which may hold a key."""
        return urlsplit(self.base_url).netloc.rpartition("@")[2]

    @cached_property
    def _client(self) -> Any:
        try:
            from openai import OpenAI
        except ImportError:
            raise JudgelabError(
                'A server needs its client: pip install "judgelab[openai]".'
            ) from None
        key = _key() or "none"
        return OpenAI(
            api_key=key, base_url=self.base_url, timeout=self.timeout, max_retries=self.retries
        )

    def post(self, messages: Messages, **options: Any) -> dict[str, Any]:
        """A chat completion, with at least one choice."""
        client = self._client
        body = {"model": self.model, "messages": messages, **options}
        import openai

        try:
            answer = client.post("/chat/completions", body=body, cast_to=object)
            answer = json.loads(_blanked(json.dumps(answer)))
            if isinstance(answer["choices"][0]["message"], dict):
                return answer
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            raise Refused(f"the server refused: {_blanked(error.message)[:200]}") from None
        except openai.APIError as error:
            raise self._failure(f"gave no answer ({_blanked(error.message)[:200]})") from None
        except (LookupError, TypeError, ValueError):
            pass
        raise self._failure("did not answer with a chat completion")

    def _failure(self, problem: str) -> JudgelabError:
        return JudgelabError(
            f"The server at {self.host} {' '.join(problem.split())}. Check its address, the "
            "model's name and OPENAI_API_KEY. The same command resumes from here."
        )

    def explore(self, messages: Messages) -> None:
        """Find which options it takes, and whether it `continues`."""
        if self.options is not None:
            return
        for options in _OPTIONS:
            try:
                plain = self.post(messages, **_limited(options, 1))
            except Refused as refusal:
                if not options:
                    raise self._failure(f"takes no request ({refusal})") from None
                continue
            # If the reply is continued, one word of it is one more token. A new turn costs several.
            started = [*messages, {"role": "assistant", "content": "The"}]
            with suppress(Refused, LookupError, TypeError):
                longer = self.post(started, **_limited(options, 1), **_CONTINUE)
                added = longer["usage"]["prompt_tokens"] - plain["usage"]["prompt_tokens"]
                self.continues = added == 1
            self.options = options
            return

    def complete(self, messages: Messages, start: str, tokens: int) -> dict[str, Any]:
        """The `text` that follows `start`, and any `tokens`, each with its likeliest rivals."""
        options = _limited(self.options or {}, tokens)
        if start:
            messages = [*messages, {"role": "assistant", "content": start}]
            options |= _CONTINUE
        choice = self.post(messages, **options)["choices"][0]
        steps: list[list[Any]] = [
            [
                step["token"],
                [[top["token"], top["logprob"]] for top in step.get("top_logprobs") or ()],
            ]
            for step in (choice.get("logprobs") or {}).get("content") or ()
        ]
        text = str(choice["message"].get("content") or "").removeprefix(start)
        if (joined := "".join(token for token, _ in steps)).strip().startswith(text.strip()):
            text = joined or text
        cut = choice.get("finish_reason") == "length"
        return {"text": text, "tokens": steps, "after_cue": bool(start), "cut": cut}


def _limited(options: dict[str, Any], tokens: int) -> dict[str, Any]:
    return options | {"max_tokens": tokens} if options else {}


def _key() -> str:
    return os.environ.get("OPENAI_API_KEY", "").strip()


def _blanked(text: str) -> str:
    """A placeholder such as "none" or "x" is no secret, and would blank parts of words."""
    return text.replace(_key(), "[the key]") if len(_key()) >= 8 else text
