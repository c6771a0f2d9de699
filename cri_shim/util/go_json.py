"""Decoding JSON into msgspec types with the semantics of Go's `encoding/json`.

Go programs are the reference readers of manifests, image configs, token replies and CNI files, so
a document must mean here what it means to them:

- A key matches a struct field in any letter case. An exact match has priority.
- `null` resets a list, a dict or an optional struct to its default, and leaves any other field
  unchanged. As a list element or dict value, it is the zero value of the element type.
- A repeated key is decoded into the earlier value: structs and dicts merge, others are replaced.
- Each invalid UTF-8 byte and each unpaired surrogate escape becomes U+FFFD.

msgspec does all parsing and validation. This module splits the document into `msgspec.Raw` spans
as far as the schema describes it, and reassembles them in canonical form. Unknown fields are
skipped without being decoded, so they take no memory.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any
lazy import json

import msgspec
from msgspec import Raw, inspect

MAX_DOCUMENT_BYTES = 16 << 20
MAX_VALUE_COUNT = 1 << 18
"""The limit on the keys and list elements of one document, outside of unknown fields."""

_NULL = Raw(b"null")
_ARRAY_TYPES = (inspect.ListType, inspect.VarTupleType, inspect.SetType, inspect.FrozenSetType)
_OBJECT_TYPES = (inspect.StructType, inspect.DictType)
_ZERO_VALUES: dict[type[inspect.Type], object] = {
    inspect.StrType: "",
    inspect.BytesType: "",
    inspect.IntType: 0,
    inspect.FloatType: 0,
    inspect.BoolType: False,
    **dict.fromkeys(_ARRAY_TYPES, ()),
}
_HIGH_SURROGATE = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW_SURROGATE = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_UNPAIRED_SURROGATE = rb"%s(?!%s)|%s(?<!%s.{6})" % (
    (_HIGH_SURROGATE, _LOW_SURROGATE, _LOW_SURROGATE, _HIGH_SURROGATE)
)
# Go folds one character at a time. Only these two fold to ASCII letters from outside of ASCII.
_CASE_FOLDING = str.maketrans(
    "ABCDEFGHIJKLMNOPQRSTUVWXYZ\N{KELVIN SIGN}\N{LATIN SMALL LETTER LONG S}",
    "abcdefghijklmnopqrstuvwxyzks",
)

_split_array = msgspec.json.Decoder(list[Raw]).decode
_get_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


def decode_json[T](
    data: bytes,
    schema: type[T],
    *,
    allow_trailing_data: bool = False,
    reject_ambiguous_keys: bool = False,
) -> T:
    """Decode `data` into `schema`, as Go's `json.Unmarshal` does.

    `allow_trailing_data` ignores what follows the first value, as `json.Decoder.Decode` does.
    `reject_ambiguous_keys` is for signed documents, which every parser must read alike: it rejects
    a repeated key, and a key that matches a field only after case folding.

    Raises `msgspec.DecodeError` if `data` is malformed, exceeds a limit or does not fit `schema`.
    """
    if len(data) > MAX_DOCUMENT_BYTES:
        raise msgspec.DecodeError(
            f"the document has {len(data)} bytes; the limit is {MAX_DOCUMENT_BYTES}"
        )
    data = _replace_invalid_unicode(data)
    try:
        if allow_trailing_data:
            data = _strip_trailing_data(data)
        document = msgspec.json.decode(data, type=Raw)
        normalizer = _Normalizer(reject_ambiguous_keys)
        normalized = normalizer.normalize_element(document, _get_type_info(schema))
        return msgspec.json.decode(msgspec.json.encode(normalized), type=schema)
    except RecursionError:
        raise msgspec.DecodeError("the document is nested too deeply") from None


def fold_key(key: str) -> str:
    """Return the form of `key` that Go compares with the ASCII name of a struct field."""
    return key.lower() if key.isascii() else key.translate(_CASE_FOLDING)


class _Key:
    """An object key that compares by identity, so that a dict keeps repeated keys."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class _Normalizer:
    """Rewrites one document as dicts and lists of `Raw` leaves, with the schema's own keys."""

    def __init__(self, reject_ambiguous_keys: bool) -> None:
        self._reject_ambiguous_keys = reject_ambiguous_keys
        self._remaining_value_count = MAX_VALUE_COUNT
        self._split_object = msgspec.json.Decoder(dict[_Key, Raw], dec_hook=self._create_key).decode

    def normalize_element(self, raw: Raw, info: inspect.Type, previous: Any = None) -> Any:
        """Normalize `raw` as a value of type `info` that is decoded into `previous`.

        A value of the wrong type is returned unchanged, for msgspec to report with its path.
        """
        if raw == _NULL:
            return _get_zero_value(info) if previous is None or _is_nullable(info) else previous
        first_byte = memoryview(raw)[0]
        for member in _list_union_members(info):
            if first_byte == ord("{") and isinstance(member, _OBJECT_TYPES):
                result = previous if isinstance(previous, dict) else {}
                if isinstance(member, inspect.StructType):
                    return self._merge_struct(raw, member, result)
                return self._merge_dict(raw, member, result)
            if first_byte == ord("[") and isinstance(member, _ARRAY_TYPES):
                elements = previous if isinstance(previous, list) else []
                return self._merge_array(raw, member.item_type, elements)
            if first_byte == ord('"') and isinstance(member, inspect.BytesType):
                return re.sub(r"[\r\n]", "", msgspec.json.decode(raw, type=str))
        return raw

    def _merge_struct(
        self, raw: Raw, info: inspect.StructType, result: dict[str, Any]
    ) -> dict[str, Any]:
        fields = _index_fields(info.cls)
        for key, value in self._list_members(raw):
            field = fields.get(key) or fields.get(fold_key(key))
            if field is None:
                if info.forbid_unknown_fields or key == info.tag_field:
                    result[key] = value
                continue
            name = field.encode_name
            if self._reject_ambiguous_keys and key != name:
                raise msgspec.ValidationError(f"key {key!r} is ambiguous; expected {name!r}")
            if value != _NULL or field.required:
                result[name] = self.normalize_element(value, field.type, result.get(name))
            elif _is_nullable(field.type):
                result.pop(name, None)
        return result

    def _merge_dict(
        self, raw: Raw, info: inspect.DictType, result: dict[str, Any]
    ) -> dict[str, Any]:
        for key, value in self._list_members(raw):
            result[key] = self.normalize_element(value, info.value_type)
        return result

    def _merge_array(self, raw: Raw, item_type: inspect.Type, previous: list[Any]) -> list[Any]:
        # The commas bound the element count before the elements are allocated.
        self._check_value_count(bytes(raw).count(b","))
        elements = _split_array(raw)
        self._remaining_value_count -= len(elements)
        return [
            self.normalize_element(
                element, item_type, previous[index] if index < len(previous) else None
            )
            for index, element in enumerate(elements)
        ]

    def _list_members(self, raw: Raw) -> list[tuple[str, Raw]]:
        members = [(key.text, value) for key, value in self._split_object(raw).items()]
        if self._reject_ambiguous_keys:
            seen_keys = set()
            for key, _ in members:
                if key in seen_keys:
                    raise msgspec.ValidationError(f"key {key[:100]!r} is ambiguous: it is repeated")
                seen_keys.add(key)
        return members

    def _create_key(self, _: type, text: str) -> _Key:
        self._check_value_count(1)
        self._remaining_value_count -= 1
        return _Key(text)

    def _check_value_count(self, value_count: int) -> None:
        if value_count > self._remaining_value_count:
            raise msgspec.ValidationError(
                f"the document has too many values; the limit is {MAX_VALUE_COUNT}"
            )


@cache
def _index_fields(struct_type: type) -> dict[str, inspect.Field]:
    """Map the exact and the folded JSON name of each field of `struct_type` to the field."""
    info = _get_type_info(struct_type)
    assert isinstance(info, inspect.StructType)
    by_folded_name = {fold_key(field.encode_name): field for field in reversed(info.fields)}
    return by_folded_name | {field.encode_name: field for field in info.fields}


def _list_union_members(info: inspect.Type) -> tuple[inspect.Type, ...]:
    if isinstance(info, inspect.Metadata):
        return _list_union_members(info.type)
    return info.types if isinstance(info, inspect.UnionType) else (info,)


def _is_nullable(info: inspect.Type) -> bool:
    """Return whether `info` stands for a Go slice, map, interface or pointer to a struct."""
    members = _list_union_members(info)
    nullable_types = (*_ARRAY_TYPES, inspect.DictType, inspect.AnyType, inspect.RawType)
    return any(
        isinstance(member, nullable_types)
        or (isinstance(member, inspect.StructType) and len(members) > 1)
        for member in members
    )


def _get_zero_value(info: inspect.Type) -> object:
    member, *other_members = _list_union_members(info)
    if other_members:
        return None
    return {} if isinstance(member, _OBJECT_TYPES) else _ZERO_VALUES.get(type(member))


def _replace_invalid_unicode(data: bytes) -> bytes:
    try:
        data.decode()
    except UnicodeDecodeError:
        # errors="replace" would give one U+FFFD for a truncated sequence, and Go one per byte.
        text = data.decode(errors="surrogateescape")
        data = text.translate(dict.fromkeys(range(0xDC80, 0xDD00), 0xFFFD)).encode()
    if b"\\ud" in data or b"\\uD" in data:
        # After this replacement, each backslash starts an escape.
        data = re.sub(_UNPAIRED_SURROGATE, rb"\\ufffd", data.replace(b"\\\\", b"\\u005c"))
    return data


def _strip_trailing_data(data: bytes) -> bytes:
    text = data.decode().lstrip(" \t\r\n")
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except ValueError as error:
        raise msgspec.DecodeError(f"JSON is malformed: {error}") from None
    return text[:end].encode()
