"""Restore the nested values of a Parquet or Arrow column to the JSON that they were made from."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from muster.data.errors import require


def restorer(arrow_type: Any) -> Callable[[Any], Any]:
    """Return a function that restores one value of an Arrow type, as `to_pylist` gave it.

    A struct has the fields of all the objects in its column, with nulls for those that its own object lacked. They are
    removed. A value of Arrow's JSON type is parsed, and keeps its nulls.
    """
    types = require("pyarrow.types")
    if getattr(arrow_type, "extension_name", "") == "arrow.json":
        return _parse
    if types.is_struct(arrow_type):
        fields = {field.name: restorer(field.type) for field in arrow_type}
        return lambda value: value and {name: fields[name](each) for name, each in value.items() if each is not None}
    if types.is_map(arrow_type):
        item = restorer(arrow_type.item_type)
        return lambda value: None if value is None else {name: item(each) for name, each in value}
    if types.is_nested(arrow_type) and hasattr(arrow_type, "value_type"):
        item = restorer(arrow_type.value_type)
        return lambda value: value and [item(each) for each in value]
    if types.is_timestamp(arrow_type) or types.is_date(arrow_type):
        # Arrow's JSON reader makes a timestamp of any text that looks like one, and of a date at midnight.
        return lambda value: value and value.isoformat().removesuffix("T00:00:00")
    return lambda value: value


def _parse(text: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(text)
    return text
