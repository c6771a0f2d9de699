"""Decoding seccomp profiles, hook files and CDI specs as the Go runtimes read them.

Both decoders raise `ValueError` or `msgspec.DecodeError`.
"""

import re
from collections.abc import Callable, Set
from functools import cache
from typing import Any
lazy import difflib

import msgspec
from msgspec import inspect
lazy import yaml

from cri_shim.util import go_json

_COMMENT_KEY = re.compile(r"[$_#/].*|x-.*|comments?|description")
_TYPO_SIMILARITY = 0.8
_YAML_NULL_TAG = "tag:yaml.org,2002:null"

_get_type_info: Callable[[type], inspect.Type] = cache(inspect.type_info)


def decode_json_config[T](data: bytes, schema: type[T]) -> T:
    """Decode the JSON `data` into `schema`, ignoring unknown keys that only describe the file.

    Go ignores every unknown key, so a misspelled condition silently widens its rule. Here a key
    is an error if it resembles a field, or if its value could hold a rule or a condition.
    """
    _validate_keys(go_json.decode_json(data, object), _get_type_info(schema), "$", schema)
    return go_json.decode_json(data, schema)


def decode_yaml_config[T](data: bytes, schema: type[T]) -> T:
    """Decode the first document of the YAML or JSON `data` into `schema`.

    As in Go, a scalar in a string field keeps its source text: `1.10` is "1.10", not a number.
    """
    try:
        if (node := next(yaml.compose_all(data, yaml.CSafeLoader), None)) is None:
            raise ValueError("the file is empty")
        document = _convert_yaml_node(node, _get_type_info(schema))
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error
    return go_json.decode_json(msgspec.json.encode(document), schema)


def _validate_keys(value: object, info: inspect.Type, path: str, schema: type) -> None:
    info = _strip_optional(info)
    if isinstance(value, list) and isinstance(info, inspect.ListType):
        for index, element in enumerate(value):
            _validate_keys(element, info.item_type, f"{path}[{index}]", schema)
    elif isinstance(value, dict) and isinstance(info, inspect.StructType):
        field_types = _get_field_types(info.cls)
        for key, member in value.items():
            if field_type := field_types.get(go_json.fold_key(key)):
                _validate_keys(member, field_type, f"{path}.{key}", schema)
            elif not _is_descriptive(key, member, schema, is_top_level=path == "$"):
                expected = ", ".join(field.encode_name for field in info.fields)
                raise ValueError(f"unknown field `{key}` at `{path}`; expected one of {expected}")


def _is_descriptive(key: str, value: object, schema: type, *, is_top_level: bool) -> bool:
    """Return whether the unknown `key` with `value` can be ignored without changing a rule."""
    key = go_json.fold_key(key)
    if _COMMENT_KEY.fullmatch(key):
        return True
    if is_top_level:
        field_names: Set[str] = _get_field_types(schema).keys()
        may_hold_rule = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    else:
        field_names = _collect_field_names(_get_type_info(schema))  # a field may be misplaced
        may_hold_rule = not isinstance(value, str | None)
    return not (may_hold_rule or difflib.get_close_matches(key, field_names, 1, _TYPO_SIMILARITY))


def _convert_yaml_node(node: yaml.Node, info: inspect.Type) -> Any:
    info = _strip_optional(info)
    if node.tag == _YAML_NULL_TAG:
        return None
    if isinstance(node, yaml.SequenceNode):
        item_type = info.item_type if isinstance(info, inspect.ListType) else inspect.AnyType()
        items = (item for item in node.value if item.tag != _YAML_NULL_TAG)  # Go skips a null
        return [_convert_yaml_node(item, item_type) for item in items]
    if isinstance(node, yaml.MappingNode):
        yaml.constructor.SafeConstructor().flatten_mapping(node)  # applies `<<` merge keys
        members = {str(key.value): member for key, member in node.value}
        return {
            key: _convert_yaml_node(member, _get_member_type(info, key))
            for key, member in members.items()
        }
    if isinstance(info, inspect.IntType) and re.fullmatch("0o[0-7]+", node.value):
        return int(node.value, 8)  # YAML 1.2, which PyYAML does not implement
    if isinstance(info, inspect.IntType | inspect.BoolType):
        return yaml.constructor.SafeConstructor().construct_object(node)
    return node.value


def _get_member_type(info: inspect.Type, key: str) -> inspect.Type:
    field_types = _get_field_types(info.cls) if isinstance(info, inspect.StructType) else {}
    return field_types.get(go_json.fold_key(key), inspect.AnyType())


def _collect_field_names(info: inspect.Type) -> set[str]:
    """Return the case-folded field names of all structs that are reachable from `info`."""
    info = _strip_optional(info)
    if isinstance(info, inspect.ListType):
        return _collect_field_names(info.item_type)
    if isinstance(info, inspect.StructType):
        field_types = _get_field_types(info.cls)
        return set(field_types).union(*map(_collect_field_names, field_types.values()))
    return set()


def _strip_optional(info: inspect.Type) -> inspect.Type:
    """Return the type `X` for an `info` of `X | None`, and any other `info` unchanged."""
    if isinstance(info, inspect.UnionType):
        return next(member for member in info.types if not isinstance(member, inspect.NoneType))
    return info


@cache
def _get_field_types(struct_type: type) -> dict[str, inspect.Type]:
    info = _get_type_info(struct_type)
    assert isinstance(info, inspect.StructType)
    return {go_json.fold_key(field.encode_name): field.type for field in info.fields}
