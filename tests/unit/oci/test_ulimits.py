"""The validation and clamping of ulimits."""

import pytest

from cri_shim.errors import InvalidRequest, Unsupported
from cri_shim.oci import capabilities
from cri_shim.oci.daemon_limits import DaemonLimits


def build_ulimit(name, soft, hard):
    return {"name": name, "soft": {"value": soft}, "hard": {"value": hard}}


@pytest.mark.parametrize(
    ("ulimits", "message"),
    [
        ([build_ulimit("", 1, 1)], "'' is unknown"),
        ([build_ulimit("RLIMIT_CORE", 1, 1)], "'RLIMIT_CORE' is unknown"),
        ([build_ulimit("core", 1, 1)] * 2, "core is listed twice"),
        ([{"name": "core", "soft": {}}], "needs both soft and hard"),
        ([{"name": "core", "hard": {}}], "needs both soft and hard"),
        ([build_ulimit("core", -1, 5)], "soft -1 exceeds hard 5"),
        ([build_ulimit("core", -2, -1)], "expected -1 or more"),
        ([build_ulimit("core", 0, -2)], "expected -1 or more"),
    ],
)
def test_malformed_ulimits_are_rejected(build_spec, ulimits, message):
    with pytest.raises(InvalidRequest, match=message):
        build_spec(security={"ulimits": ulimits})


def test_unlimited_is_the_maximum_for_nofile_and_infinity_for_others(build_spec):
    ulimits = [build_ulimit("nofile", 5, -1), build_ulimit("as", 2**63 - 1, -1)]
    assert build_spec(security={"ulimits": ulimits})["process"]["rlimits"] == [
        {"type": "RLIMIT_NOFILE", "soft": 5, "hard": 1 << 20},
        {"type": "RLIMIT_AS", "soft": 2**63 - 1, "hard": 2**64 - 1},
    ]


def test_daemon_hard_limit_clamps_a_default_and_rejects_a_request(build_spec, monkeypatch):
    all_capabilities = frozenset(capabilities.CAPABILITY_NAMES)
    daemon_limits = DaemonLimits(all_capabilities, 1024, 0, hard_ulimits={"memlock": 4096})
    monkeypatch.setattr(DaemonLimits, "detect", lambda: daemon_limits)
    rlimits = build_spec(settings={"ulimits": {"memlock": -1}})["process"]["rlimits"]
    assert {"type": "RLIMIT_MEMLOCK", "soft": 4096, "hard": 4096} in rlimits
    for ulimit in (build_ulimit("memlock", 0, -1), build_ulimit("nofile", 2048, -1)):
        with pytest.raises(Unsupported, match="can grant at most"):
            build_spec(security={"ulimits": [ulimit]})
