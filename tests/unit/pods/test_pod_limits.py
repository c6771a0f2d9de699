"""The node's limits, and the annotations that lower them."""

import pytest

from cri_shim.config.containers import ContainersConfig
from cri_shim.errors import InvalidRequest
from cri_shim.pods.pod_limits import LOG_RATE_ANNOTATION, WRITABLE_BYTES_ANNOTATION, resolve_limits


@pytest.mark.parametrize(
    ("configured", "text", "expected"),
    [
        (0, "2Mi", 2 << 20),
        (0, "2000k", 2_000_000),
        (0, "9" * 19 + "Ti", 2**63 - 1),
        (1 << 30, "1G", 10**9),
        (1 << 30, "2G", 1 << 30),
        (1 << 30, "1048576", 1 << 20),
    ],
)
def test_annotation_only_lowers_its_own_limit(configured, text, expected):
    settings = ContainersConfig(max_writable_bytes=configured, log_bytes_per_second=configured)
    assert resolve_limits(settings, {WRITABLE_BYTES_ANNOTATION: text}) == (expected, configured)
    assert resolve_limits(settings, {LOG_RATE_ANNOTATION: text}) == (configured, expected)


@pytest.mark.parametrize("text", ["", "0", "-1", "1023", "1.5Gi", "1GB", "1Mi\n", "9" * 5000])
def test_malformed_or_small_annotation_is_rejected(text):
    with pytest.raises(InvalidRequest, match=LOG_RATE_ANNOTATION):
        resolve_limits(ContainersConfig(), {LOG_RATE_ANNOTATION: text})


@pytest.mark.parametrize("key", ["max_writable_bytes", "log_bytes_per_second"])
def test_setting_below_its_minimum_is_rejected(key):
    with pytest.raises(ValueError, match=f"`{key}` is 100; expected 0, or at least"):
        ContainersConfig(**{key: 100})
