"""Describing a validation error by its TOML key, with the nearest valid spelling."""

import difflib
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import inspect

from cri_shim.config import schema
from cri_shim.config.peer_files import identify_peer_format
from cri_shim.config.settings import Config

_ANY_NAME = "[...]"  # msgspec does not say which entry of a mapping is invalid


def format_validation_error(
    error: msgspec.ValidationError,
    values: Mapping[str, Any],
    convert: Callable[[Any], Config],
) -> str:
    """Return the message for `error`, which `convert` raised for `values`."""
    if peer_format := identify_peer_format(values):
        peer = "containerd" if peer_format == "containerd" else "CRI-O"
        return (
            f"it has settings of {peer}, which are not valid here ({error}). "
            "`cri-shim config convert FILE` prints their equivalent"
        )
    message = str(error).replace(" - at `key` in ", " as a name - at ")
    description, _, key_path = message.partition(" - at `$")
    key_path = key_path.strip(".`")
    key = _resolve_entry_name(key_path, values, convert)
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", description, re.DOTALL):
        name = f"{key}.{unknown[1]}".lstrip(".")
        return f"unknown key `{name}`{_suggest_key(unknown[1], _list_choices(key_path))}"
    if invalid := re.fullmatch(r"Invalid enum value '(.*)'", description, re.DOTALL):
        suggestion = _suggest_spelling(invalid[1], _list_choices(key_path))
        return f"`{key}` cannot be {invalid[1]!r}{suggestion}"
    description = description.replace("`object`", "`table`").replace("Object missing", "missing")
    if description == "Expected `array`, got `table`":
        description += f"; write [[{key}]]"
    return f"`{key}`: {description}" if key else description


def _resolve_entry_name(key_path: str, values: Any, convert: Callable[[Any], Config]) -> str:
    """Replace `[...]` in `key_path` with the name of the first entry that is invalid by itself."""
    table, found, rest = key_path.partition(_ANY_NAME)
    if not found:
        return key_path
    for segment in table.split("."):
        values = values[segment]
    for name, entry in values.items():
        single_entry = {name: entry}
        for segment in reversed(table.split(".")):
            single_entry = {segment: single_entry}
        try:
            convert(single_entry)
        except msgspec.ValidationError:
            return f"{table}.{name}{rest}"
    return key_path


def _suggest_key(name: str, choices: list[str]) -> str:
    """Suggest a fix for the unknown key `name`. An appended line belongs to the last table."""
    table_headers = [
        table.header for table in schema.list_tables() if any(k.name == name for k in table.keys)
    ]
    if "" in table_headers:
        return "; it belongs above every table"
    return _suggest_spelling(name, choices) + (
        f" ({table_headers[0]} has such a key)" if table_headers else ""
    )


def _suggest_spelling(text: str, choices: list[str]) -> str:
    if nearest := difflib.get_close_matches(text.lower(), choices, n=1):
        return f"; did you mean `{nearest[0]}`?"
    return f"; the choices are {', '.join(choices)}" if choices else ""


def _list_choices(key_path: str) -> list[str]:
    """Return the valid keys or values at `key_path`, such as `admission.deny[0]`."""
    value_type = inspect.type_info(Config)
    for name in filter(None, re.sub(r"\[[^]]*]", "", key_path).split(".")):
        fields = value_type.fields if isinstance(value_type, inspect.StructType) else ()
        value_type = schema.get_element_type(
            next((f.type for f in fields if f.name == name), inspect.AnyType())
        )
    if isinstance(value_type, inspect.StructType):
        return [field.name for field in value_type.fields]
    return list(map(str, value_type.values)) if isinstance(value_type, inspect.LiteralType) else []
