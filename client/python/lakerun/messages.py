"""The server's replies, as dicts that also have typed attributes."""

import base64
import datetime
import functools
import inspect
import types
import typing
from typing import Any, Self

import pyarrow as pa

from lakerun.connection import Json


class Message(dict[str, Any]):
    """A reply. Its attributes have real integers and times.

    It is also the protocol's JSON as a dict, in which a 64-bit integer or a time is text: where `table.version` is 3,
    `table["version"]` is "3".
    """

    def __init_subclass__(cls) -> None:
        for name, kind in inspect.get_annotations(cls).items():
            setattr(cls, name, property(functools.partial(_attribute, name=name, kind=kind)))

    @classmethod
    def of(cls, reply: Json) -> Self:
        return cls(reply)

    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in inspect.get_annotations(type(self)) if name != "schema"}
        shown = (f"{name}={value!r}" for name, value in values.items() if value not in (None, "", [], {}))
        return f"{type(self).__name__}({', '.join(shown)})"


def _attribute(message: Message, name: str, kind: Any) -> Any:
    return _converted(message.get(name), kind)


def _converted(value: Any, kind: Any) -> Any:
    """A field that an older server lacks is None, zero or empty."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value in (None, "") else _converted(value, arguments[0])
    if origin is list:
        return [_converted(item, arguments[0]) for item in value or ()]
    if origin is dict:
        return {key: _converted(item, arguments[1]) for key, item in (value or {}).items()}
    if origin is typing.Literal:
        return value
    if kind is datetime.datetime:
        return datetime.datetime.fromisoformat(value)
    if kind is pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(value)))
    return kind() if value is None else getattr(kind, "of", kind)(value)


class TableRef(Message):
    """A table as it was named. One of `name` and `path` is empty."""

    name: str
    path: str
    format: str
