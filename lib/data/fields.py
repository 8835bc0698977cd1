"""The fields of a row or a message. Taking one marks it, so the unused ones are known exactly."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ..errors import UserError, error_context

Record = dict[str, Any]
# numpy prints [1 2] and array([1, 2], dtype=object). Strings are matched only to pass over them.
STRING = r"""(?P<string>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
NUMPY = re.compile(STRING + r"""|array\(|,\s*dtype=\w+\)|(?P<gap>(?<=[]})'"\d])\s+(?=[\w[{'"]))""")


class Dropped(Exception):
    """A well-formed row with nothing to learn from. It is counted under this reason."""


@lru_cache(maxsize=1024)
def field_name(key: str) -> str:
    """' System Prompt' and 'system_prompt' name the same field."""
    return "_".join(str(key).lower().split())


def is_empty(value: Any) -> bool:
    return not value and value != 0  # 0 and False are values


class Fields:
    def __init__(self, record: Record, where: str = "") -> None:
        self.record, self.where = record, where
        self.values: Record = {}
        self.spellings: dict[str, str] = {}  # each name, as the file writes it
        self.used: set[str] = set()
        self.notes: list[str] = []  # what was left out, other than whole fields
        self.fate = "unused"  # how the counts describe a field that was not taken
        for key, value in record.items():
            name = field_name(key)
            if name in record or name in self.values:  # of Text and text, only one can be read
                name = key
            self.spellings[name] = key
            self.values[name] = value if value == value else None  # pandas's missing value is NaN

    def first(self, *names: str) -> str | None:
        """The first of these fields that holds something, or else the first that is there."""
        present = None
        for name in names:
            if name in self.values:
                if not is_empty(self.values[name]):
                    return name
                present = present or name
        return present

    def take(self, *names: str) -> Any:
        """The value under any of these synonyms, or None. One that disagrees stays unused."""
        name = self.first(*names)
        if name is None:
            return None
        for synonym in names:
            if synonym in self.values and self.values[synonym] == self.values[name]:
                self.used.add(synonym)
        return self.values[name]

    def set_aside(self, names: Sequence[str]) -> None:
        """Hide the fields that the calling script reads itself, from `record`."""
        for name in names:
            self.record[name] = self.values.pop(field_name(name), None)
            if is_empty(self.record[name]):
                raise UserError(f"this script needs the field {name} in every row")

    def unused(self) -> list[str]:
        return [k for k, value in self.values.items() if k not in self.used and not is_empty(value)]

    def left_out(self) -> list[str]:
        """For the counts: all that was left out of this row."""
        names = [self.spellings.get(name, name) for name in self.unused()]
        return self.notes + [f"with the field {name} {self.fate}" for name in names]

    def unknown_format(self, accepted: str) -> UserError:
        found = ", ".join(self.record) or "(none)"
        advice = "Rename fields with --columns OLD=NEW"
        return UserError(f"found the fields {found}, but need one of: {accepted}. {advice}")


def decode(value: Any, name: str) -> Any:
    """A list or an object that may have been saved as a string: as JSON, or as Python prints it."""
    if not isinstance(value, str) or not value:
        return value
    with suppress(ValueError):
        return decode(json.loads(value), name)  # some writers encode twice
    literal = NUMPY.sub(lambda found: "," if found["gap"] else found["string"] or "", value)
    try:
        return ast.literal_eval(literal.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError):
        raise UserError(f"{name} is not valid JSON: {value:.60}") from None


def as_text(value: Any, name: str) -> str:
    if type(value) in (str, int, float):
        return str(value)
    if not is_empty(value):
        raise UserError(f"{name} must be text, not {value!s:.60}")
    return ""


def is_true(value: Any) -> bool:
    """Read a label: true or false, 1 or 0, yes or no, as such or as text in any case."""
    spelling = str(value).strip().lower()
    if spelling not in ("true", "1", "1.0", "yes", "false", "0", "0.0", "no"):
        raise UserError(f"expected true or false, or 1 or 0, not {value!r:.60}")
    return spelling in ("true", "1", "1.0", "yes")


def is_trained(fields: Fields, *names: str) -> bool:
    """False if any of these flags is false."""
    for name in names:
        if not is_empty(value := fields.take(name)):
            with error_context(f"{name} (to ignore it, pass --columns {name}=)"):
                if not is_true(value):
                    return False
    return True
