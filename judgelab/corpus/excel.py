"""The sheets of an Excel workbook, each cell as the text that Excel shows."""

import re
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from typing import IO, Any

from openpyxl import load_workbook

_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_SECTION = re.compile(rf"((?:{_LITERAL}|[^;])*);?")
_NUMBER = re.compile(
    rf"(?P<before>(?:{_LITERAL}|[^0#?.])*?)"
    r"(?P<number>General|@|(?:[#0] +)?[?#]+/[?#\d]+|[0#?,]*\.?[0#?]+,*(?:E[+-]0+)?)?"
    rf"(?P<after>(?:{_LITERAL}|[^0#?])*)",
    re.IGNORECASE,
)
_DATE_PART = re.compile(rf"\[h+\]|{_LITERAL}|AM/PM|y+|m+|d+|h+|s+|.", re.IGNORECASE)
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
"""Excel shows these in each reader's own style, so we take ISO's."""


def read_sheets(file: IO[bytes]) -> dict[str, Iterator[list[str]]]:
    """The visible ones. A formula gives its saved value, and one with none its own text."""
    saved, typed = (load_workbook(file, read_only=True, data_only=flag) for flag in (True, False))
    return {
        values.title: _rows(values, formulas)
        for values, formulas in zip(saved.worksheets, typed.worksheets, strict=True)
        if values.sheet_state == "visible"
    }


def _rows(values: Any, formulas: Any) -> Iterator[list[str]]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs write a wrong size
    for cells, typed in zip(values.rows, formulas.values, strict=True):
        yield list(map(_shown, cells, typed))


def _shown(cell: Any, typed: Any) -> str:
    value = cell.value
    if value is None:
        return "" if cell.data_type == "str" or typed is None else str(typed)  # "str": a saved ""
    if isinstance(value, str):
        return re.sub("_x000D_\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return format_number(value, cell.number_format)
    return format_date(value, cell.number_format)


def format_number(value: float, code: str) -> str:
    """Under a format such as `#,##0.00`, `0%`, `# ?/?`, `0.0E+00` or `000-0000`."""
    sections = [section for section in _SECTION.findall(code) if section] or ["General"]
    place = 1 if value < 0 else 2 if value == 0 else 0
    section = sections[place if place < len(sections) else 0]
    sign = "-" if value < 0 and len(sections) == 1 else ""
    size = Decimal(f"{abs(value):.15g}") * 100 ** re.sub(_LITERAL, "", section).count("%")
    if not (parts := _NUMBER.fullmatch(section)):
        return sign + _into_slots(f"{size:.0f}", section)
    number = _digits(size, parts["number"]) if parts["number"] else ""
    return sign + _literal(parts["before"]) + number + _literal(parts["after"])


def _digits(size: Decimal, pattern: str) -> str:
    if pattern.lower() in ("general", "@"):
        return f"{size:f}"
    if "/" in pattern:
        whole = int(size) if " " in pattern else 0
        under = pattern.partition("/")[2]
        if under.isdigit():
            top = round((size - whole) * int(under))
            bottom = int(under)
        else:
            nearest = Fraction(size - whole).limit_denominator(10 ** len(under) - 1)
            top, bottom = nearest.as_integer_ratio()
        if top % bottom == 0:
            return str(whole + top // bottom)
        return f"{whole or ''} {top}/{bottom}".strip()
    pattern, _, exponent = pattern.upper().partition("E")
    if exponent:
        power = size.adjusted() if size else 0
        return f"{_digits(size.scaleb(-power), pattern)}E{power:+0{len(exponent)}d}"
    size /= 1000 ** (len(pattern) - len(pattern.rstrip(",")))
    before, _, after = pattern.rstrip(",").partition(".")
    steps = size.scaleb(len(after)).to_integral_value(ROUND_HALF_UP)
    whole, fraction = divmod(int(steps), 10 ** len(after))
    left = (f"{whole:,}" if "," in before else str(whole)).lstrip("0").zfill(before.count("0"))
    right = str(fraction).zfill(len(after)).rstrip("0").ljust(after.count("0"), "0")
    return f"{left}.{right}" if right else left


def _into_slots(digits: str, section: str) -> str:
    """For telephone numbers and postcodes, whose digits have signs between them."""
    parts = re.findall(rf"{_LITERAL}|.", section)
    slots = [n for n, part in enumerate(parts) if part in "0#?"]
    shown = ["0" if part == "0" else "" if part in "#?" else _literal(part) for part in parts]
    for slot in reversed(slots):
        taken = digits if slot == slots[0] else digits[-1:]
        shown[slot] = taken or shown[slot]
        digits = digits[:-1]
    return "".join(shown)


def _literal(code: str) -> str:
    """Quoted text and currency signs show. Colours, locales and padding do not."""

    def shown(found: re.Match) -> str:
        part = found[0]
        if part.startswith("[$"):
            return part[2:-1].partition("-")[0]
        return {'"': part[1:-1], "\\": part[1:]}.get(part[0], "")

    return re.sub(_LITERAL, shown, code)


def format_date(value: date | time | timedelta, code: str) -> str:
    """Under a format such as `d mmm yyyy`, `h:mm AM/PM` or `[h]:mm`. Names are English."""
    hours = 0
    if isinstance(value, timedelta):
        hours = value // timedelta(hours=1)
        value = datetime.min + abs(value)
    elif isinstance(value, time):
        value = datetime.combine(date.min, value)
    parts = _DATE_PART.findall(_SECTION.findall(_LOCAL_DATES.get(code, code))[0])
    names = [part.lower() for part in parts]
    codes = {"yy": "%y", "yyyy": "%Y", "mm": "%m", "mmm": "%b", "mmmm": "%B", "am/pm": "%p"}
    codes |= {"dd": "%d", "ddd": "%a", "dddd": "%A", "ss": "%S"}
    codes["hh"] = "%I" if "am/pm" in names else "%H"
    shown = []
    for n, (part, name) in enumerate(zip(parts, names, strict=True)):
        timed = {"h", "hh", "[h]", "[hh]"} & {*names[max(0, n - 2) : n]}
        timed |= {"s", "ss"} & {*names[n : n + 3]}
        known = codes | {"mm": "%M"} if timed else codes
        if name in ("[h]", "[hh]"):
            shown.append(str(hours))
        elif name in known:
            shown.append(value.strftime(known[name]))
        elif 2 * name in known:
            shown.append(str(int(value.strftime(known[2 * name]))))
        else:
            shown.append(_literal(part))
    return "".join(shown)
