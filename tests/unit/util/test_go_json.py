"""`decode_json` gives the results of Go's `encoding/json`."""

import tracemalloc

import msgspec
import pytest

from cri_shim.util.go_json import MAX_DOCUMENT_BYTES, MAX_VALUE_COUNT, decode_json


class Item(msgspec.Struct, frozen=True):
    key: str = ""
    size: int = 0


class Document(msgspec.Struct, rename="camel"):
    working_dir: str = ""
    env: list[str] = []
    labels: dict[str, str] = {}
    item: Item = Item()
    optional_item: Item | None = None
    items: list[Item] = []
    payload: bytes = b""


@pytest.mark.parametrize(
    ("text", "expected_fields"),
    [
        ('{"WORKINGDIR": "a"}', {"working_dir": "a"}),
        ('{"workingDir": "a", "workingdir": "b"}', {"working_dir": "b"}),
        (r'{"item": {"\u212aey": "a", "\u017fize": 1}}', {"item": Item("a", 1)}),
        (r'{"\u0130tem": {"key": "a"}, "working_dir": "a"}', {}),
        ('{"labels": {"a": "1", "A": "2"}}', {"labels": {"a": "1", "A": "2"}}),
        ("null", {}),
        ('{"workingDir": "a", "workingDir": null}', {"working_dir": "a"}),
        ('{"item": {"size": 1}, "item": null}', {"item": Item(size=1)}),
        ('{"optionalItem": {"size": 1}, "optionalItem": null}', {}),
        ('{"env": ["a"], "env": null}', {}),
        ('{"env": [null], "items": [null]}', {"env": [""], "items": [Item()]}),
        ('{"labels": {"a": null}}', {"labels": {"a": ""}}),
        ('{"item": {"key": "a"}, "Item": {"size": 1}}', {"item": Item("a", 1)}),
        ('{"labels": {"a": "1"}, "labels": {"b": "2"}}', {"labels": {"a": "1", "b": "2"}}),
        ('{"env": ["a", "b", "c"], "env": [null, "d"]}', {"env": ["a", "d"]}),
        ('{"items": [{"key": "a"}], "items": [{"size": 1}]}', {"items": [Item("a", 1)]}),
        (r'{"env": ["\ud83d\ude00", "\ude00\ud83d"]}', {"env": ["\U0001f600", "\ufffd\ufffd"]}),
        (r'{"env": ["\\ud83d\ude00"]}', {"env": ["\\ud83d\ufffd"]}),
        (r'{"payload": "YW\nJj", "unknown": 1e999}', {"payload": b"abc"}),
    ],
)
def test_document_decodes_as_in_go(text, expected_fields):
    assert decode_json(text.encode(), Document) == Document(**expected_fields)


def test_each_invalid_utf8_byte_is_replaced():
    assert decode_json(b'["a\xe2\x82b\xff"]', list[str]) == ["a\ufffd\ufffdb\ufffd"]


@pytest.mark.parametrize(
    "data",
    [b"", b"{}x", b"\xef\xbb\xbf{}", b'{"x": NaN}', b'{"item": {"size": 1.0}}', b'{"env": "a"}'],
)
def test_malformed_document_is_rejected(data):
    with pytest.raises(msgspec.DecodeError):
        decode_json(data, Document)


def test_trailing_data_is_ignored_on_request():
    assert decode_json(b' {"key": "a"}\n{x', Item, allow_trailing_data=True) == Item("a")


@pytest.mark.parametrize(
    "data", [b'{"Env": []}', b'{"env": [], "env": []}', b'{"labels": {"a": "", "a": ""}}']
)
def test_ambiguous_keys_are_rejected_on_request(data):
    with pytest.raises(msgspec.DecodeError, match="ambiguous"):
        decode_json(data, Document, reject_ambiguous_keys=True)


def test_unknown_field_is_rejected_if_the_schema_forbids_it():
    class StrictItem(Item, frozen=True, forbid_unknown_fields=True):
        pass

    with pytest.raises(msgspec.DecodeError, match="unknown field `typo`"):
        decode_json(b'{"Key": "a", "typo": 1}', StrictItem)


def test_unknown_field_is_not_allocated():
    data = b'{"unknown": [' + b"[]," * 1_000_000 + b"1]}"
    tracemalloc.start()
    try:
        assert decode_json(data, Document) == Document()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2 * len(data)


@pytest.mark.parametrize(
    ("prefix", "element", "count", "message"),
    [
        (b'{"env": [', b'"",', MAX_VALUE_COUNT + 1, "too many values"),
        (b'{"labels": {"": ""', b',"": ""', MAX_VALUE_COUNT + 1, "too many values"),
        (b'{"x": ', b"[", 4_000_000, "nested too deeply"),
        (b"", b" ", MAX_DOCUMENT_BYTES + 1, "the limit is"),
    ],
)
def test_limits_are_enforced(prefix, element, count, message):
    suffix = b'""]}' if prefix.endswith(b"[") else b"}}"
    with pytest.raises(msgspec.DecodeError, match=message):
        decode_json(prefix + element * count + suffix, Document)
