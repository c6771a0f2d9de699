"""Specs that earlier releases stored must survive decoding and encoding."""

import json
from pathlib import Path

import msgspec

from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cgroups.resources import Resources
from cri_shim.oci import spec_resources
from cri_shim.oci.spec import decode_process, decode_spec

# It has every field that the untyped spec builder could write.
STORED_SPEC = Path(__file__).with_name("stored_config.json").read_bytes()


def test_stored_spec_round_trips():
    assert json.loads(msgspec.json.encode(decode_spec(STORED_SPEC))) == json.loads(STORED_SPEC)


def test_stored_process_round_trips():
    expected = json.loads(STORED_SPEC)["process"]
    process = decode_process(json.dumps(expected).encode())
    assert json.loads(msgspec.json.encode(process)) == expected


def test_resize_replaces_only_the_limits():
    cgroups = CgroupManager(is_unified=False, is_systemd=False)
    spec = spec_resources.update_spec_resources(cgroups, STORED_SPEC, Resources(cpu_shares=7), {})
    expected = json.loads(STORED_SPEC)
    resources = expected["linux"]["resources"]
    expected["linux"]["resources"] = {
        "devices": resources["devices"],
        "blockIO": resources["blockIO"],
        "cpu": {"shares": 7},
    }
    assert json.loads(spec) == expected
