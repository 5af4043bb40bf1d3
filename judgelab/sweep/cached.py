"""`@jl.cached`: keep the table that a slow function of a notebook returns.

Its key is the function's code, its arguments, and the settings and functions that it reads from the
notebook. A judge counts by its weights and prompt, and pairs by their texts. The content of a file
that the function opens is not seen, so read the file outside and pass the result in.
"""

import ast
import dis
import inspect
import json
import textwrap
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from functools import wraps
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from judgelab.corpus.pairs import digest
from judgelab.errors import JudgelabError
from judgelab.judges.judge import Judge
from judgelab.sweep.shipped import stored_table
from judgelab.sweep.store import Store, as_steps

VERSION = 1
"""Raise it when a change to a method changes the tables that are made with it."""


def cached(function: Callable[..., pd.DataFrame]) -> Callable[..., pd.DataFrame]:
    """The table keeps seven digits and its `attrs`. A named index becomes columns."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> pd.DataFrame:
        def compute() -> pd.DataFrame:
            with as_steps():
                table = function(*args, **kwargs)
            if not isinstance(table, pd.DataFrame):
                raise JudgelabError(
                    f"{function.__name__} is cached, so it must return a DataFrame."
                )
            attrs = json.dumps(table.attrs)
            is_plain = isinstance(table.index, pd.RangeIndex) or not any(table.index.names)
            table = table.reset_index(drop=is_plain)
            return _with_floats(table, "float32").assign(attrs=attrs)

        given = inspect.signature(function).bind(*args, **kwargs).arguments
        key = digest(VERSION, _Describer(function).describe([function, given]))
        name = f"cached-{function.__name__}-{key}"
        table, source = stored_table(Store.root(), name, key, compute)
        attrs = json.loads(table["attrs"].iloc[0]) if len(table) else {}
        table = _with_floats(table.drop(columns=["key", "attrs"]), "float64")
        table.attrs = attrs | {"source": source}
        return table

    return wrapper


def _with_floats(table: pd.DataFrame, dtype: str) -> pd.DataFrame:
    return table.astype(dict.fromkeys(table.select_dtypes("floating"), dtype))


def _globals_read(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _globals_read(step.argval)


class _Describer:
    """Turns a value into JSON that changes whenever the value does."""

    def __init__(self, function: Callable) -> None:
        self.home = function.__module__
        self.seen: set[Callable] = set()

    def describe(self, value: Any) -> Any:
        match value:
            case None | str() | int():
                return value
            case float():
                return f"{value:.7g}"  # the last digits differ between machines
            case np.generic():
                return self.describe(value.item())
            case np.ndarray() if value.dtype.kind in "biuf":
                return value.shape, xxhash.xxh3_64_hexdigest(value.astype("<f4").tobytes())
            case pd.DataFrame() | pd.Series():
                return digest(value.to_json(orient="split", double_precision=7))
            case Judge():
                return self._judge(value)
            case Mapping():
                return self.describe(list(value.items()))
            case Set():
                return sorted(map(self.describe, value), key=digest)
            case Sequence() | np.ndarray() | pd.Index():
                return [self.describe(each) for each in value]
            case FunctionType() if value.__module__ == self.home:
                return self._function(inspect.unwrap(value))
            case FunctionType() | ModuleType() | type():
                return value.__name__
            case _ if is_dataclass(value):
                return [self.describe(getattr(value, field.name)) for field in fields(value)]
        raise JudgelabError(
            f"A cached function cannot tell when a {type(value).__name__} changes. "
            "Give it the judge, pairs, tables or numbers that it needs."
        )

    def _judge(self, judge: Judge) -> Any:
        if judge.has_user_hooks():
            return uuid.uuid4().hex  # no key can tell what a hook does
        tokens = judge.tokenizer.encode(judge.template.prompt), judge.tokenizer.chat_template
        return judge.name, judge.fingerprint(), judge.template.key, tokens

    def _function(self, function: Any) -> Any:
        if function in self.seen:
            return function.__name__
        self.seen.add(function)
        try:
            code = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
        except (OSError, SyntaxError):
            raise JudgelabError(
                f"Cannot read the code of {function.__name__}. Define it in a cell or a file."
            ) from None
        names = sorted(set(_globals_read(function.__code__)) & set(function.__globals__))
        read = [function.__globals__[name] for name in names]
        enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
        return code, self.describe([read, enclosed, function.__defaults__, function.__kwdefaults__])
