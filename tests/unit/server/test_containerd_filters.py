"""containerd's filter syntax, and the list of supported methods."""

from functools import partial
from importlib import import_module

import pytest

from cri_shim.errors import InvalidRequest
from cri_shim.server.containerd.filters import FilterSet, get_field_value
from cri_shim.server.containerd.handler import SUPPORTED_METHODS, get_full_service_name
from testing.node import REPOSITORY_ROOT

FIELDS = {
    "name": "example.com/web:1",
    "image": "",
    "labels": {"app.kind": "web server", "empty": "", "quote": 'a"\\é\n'},
}


@pytest.mark.parametrize(
    ("filters", "is_match"),
    [
        ([], True),
        (["name==other", ""], True),
        (["name"], True),
        (["image"], False),
        (["labels.empty"], True),
        (["labels.absent"], False),
        (["name==example.com/web:1"], True),
        (["name == example.com/web:1, labels.empty"], True),
        (["name==example.com/web:1,labels.absent"], False),
        (["name==other", "labels.empty"], True),
        (['labels."app.kind"=="web server"'], True),
        (['labels.app.kind=="web server"'], True),
        ([r'labels.quote=="a\"\\\u00e9\n"'], True),
        (['labels.empty==""'], True),
        (['labels.absent==""'], False),
        (['labels.absent!=""'], False),
        (["labels.absent!=a"], True),
        (['name~="^.+/"'], True),
        (["name~=/^example.com\\/web/"], True),
        (["name~=|com/web|"], True),
        (["name~=^[[:alpha:]]+[.]com"], True),
        ([r'name~="^example\\.org|^web"'], False),
        (["unknown.field==a"], False),
    ],
)
def test_filters_match_as_in_containerd(filters, is_match):
    assert FilterSet(filters).matches_object(partial(get_field_value, FIELDS)) is is_match


@pytest.mark.parametrize(
    "text",
    [
        *("name=a", "name===a", "name==", "==a", "name,", "name.", "na-me", "name==a b", " "),
        *('name=="a', "name==/a/", r'name=="\q"', r'name=="\U99999999"', 'name~="("'),
        *(r'name~="\ud800"', "name~=(?=a)"),
    ],
)
def test_malformed_filter_is_named_in_the_error(text):
    with pytest.raises(InvalidRequest, match=r"expected .* at offset") as raised:
        FilterSet([text])
    assert repr(text) in str(raised.value)


def test_required_values_are_known_only_if_every_filter_has_one():
    assert FilterSet(["id==a", "image,id==b", "id==a"]).list_required_values("id") == ["a", "b"]
    assert FilterSet(["id==a", "id!=b"]).list_required_values("id") is None
    assert FilterSet([]).list_required_values("id") is None


@pytest.mark.parametrize("name", SUPPORTED_METHODS)
def test_supported_methods_are_those_of_the_proto_and_the_manual(name):
    module = import_module(f"cri_shim.api.containerd_{name.lower()}_pb2")
    service = module.DESCRIPTOR.services_by_name[name]
    assert service.full_name == get_full_service_name(name)
    assert sorted(service.methods_by_name) == list(SUPPORTED_METHODS[name])
    methods = ", ".join(f"`{method}`" for method in SUPPORTED_METHODS[name])
    assert f"| {name} | {methods} |" in (REPOSITORY_ROOT / "docs/add-ons.md").read_text()


def test_pattern_that_would_backtrack_exponentially_is_answered():
    assert not FilterSet(["name~=^(a+)+$"]).matches_object(lambda _: "a" * 200 + "b")
