"""The schema of the configuration, with descriptions. Only commands and the docs import it."""

import ast
import inspect as python_inspect
import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from cri_shim.config.settings import Config


class KeySchema(NamedTuple):
    """The type, default and description of one key."""

    name: str
    value_type: inspect.Type
    default: Any
    """As a TOML value. None if the key is unset by default, or required."""
    is_required: bool
    description: str

    @property
    def choices(self) -> tuple[str, ...]:
        value_type = get_element_type(self.value_type)
        return (
            tuple(map(str, value_type.values))
            if isinstance(value_type, inspect.LiteralType)
            else ()
        )


class TableSchema(NamedTuple):
    """One TOML table and its keys."""

    header: str
    """Such as [pull], [handlers.NAME] or [[admission.plugins]]. Empty for the top level."""
    description: str
    keys: list[KeySchema]
    is_repeatable: bool
    """Whether it stands for any number of tables, of which there is none by default."""


def list_tables() -> Iterator[TableSchema]:
    """Yield every table, the top level first."""
    return _walk_tables(inspect.type_info(Config), "", "", "", is_repeatable=False)


def get_top_level_key(name: str) -> KeySchema:
    """Return the schema of the top-level key `name`."""
    return next(key for key in next(list_tables()).keys if key.name == name)


def get_element_type(value_type: inspect.Type) -> inspect.Type:
    """Return the innermost type of `value_type`, through lists, mappings and optionals."""
    match value_type:
        case inspect.Metadata(type=inner) | inspect.DictType(value_type=inner):
            return get_element_type(inner)
        case inspect.CollectionType(item_type=inner) | inspect.UnionType(types=(inner, *_)):
            return get_element_type(inner)
    return value_type


def convert_to_builtins(value: object) -> Any:
    """Return `value` as TOML-compatible built-in types, with paths as strings."""
    return msgspec.to_builtins(value, enc_hook=str)


def _walk_tables(
    value_type: inspect.Type, path: str, header: str, description: str, *, is_repeatable: bool
) -> Iterator[TableSchema]:
    assert isinstance(value_type, inspect.StructType)
    descriptions = _read_field_docstrings(value_type.cls)
    nested = [
        f for f in value_type.fields if isinstance(get_element_type(f.type), inspect.StructType)
    ]
    keys = [
        _build_key_schema(field, descriptions.get(field.name, ""))
        for field in value_type.fields
        if field not in nested
    ]
    yield TableSchema(header, description, keys, is_repeatable)
    for field in nested:
        name = f"{path}.{field.name}".lstrip(".")
        name += ".NAME" * isinstance(field.type, inspect.DictType)
        yield from _walk_tables(
            get_element_type(field.type),
            name,
            f"[[{name}]]" if isinstance(field.type, inspect.CollectionType) else f"[{name}]",
            descriptions.get(field.name, ""),
            is_repeatable=is_repeatable or not isinstance(field.type, inspect.StructType),
        )


def _build_key_schema(field: inspect.Field, description: str) -> KeySchema:
    default = None if field.required else field.default
    if field.default_factory is not msgspec.NODEFAULT:
        default = field.default_factory()
    return KeySchema(
        field.name, field.type, convert_to_builtins(default), field.required, description
    )


@cache
def _read_field_docstrings(section: type) -> dict[str, str]:
    """Parse the field docstrings of `section` from its source: Python does not keep them."""
    (definition,) = ast.parse(python_inspect.getsource(section)).body
    descriptions = {}
    for pair in itertools.pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                descriptions[name] = " ".join(text.split())
    return descriptions
