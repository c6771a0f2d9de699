"""Profiles from registries, whose authors are trusted less than the node's owner."""

import errno
from collections import Counter

import msgspec

from cri_shim.errors import InvalidProfile
from cri_shim.oci.seccomp import localhost
from cri_shim.oci.seccomp.argument_sets import MAX_VALUE
from cri_shim.oci.seccomp.localhost import SeccompProfile

MAX_NAME_COUNT = 4096
MAX_CONDITION_COUNT = 1024
MAX_RULES_PER_SYSCALL = 128
_MAX_ERRNO = 4095


def decode_profile(content: bytes) -> SeccompProfile:
    """Decode and validate the pulled `content`, or raise `InvalidProfile`."""
    try:
        profile = localhost.decode_profile(content)
        _validate_actions(profile)
        _validate_limits(profile)
    except (ValueError, msgspec.DecodeError) as error:
        raise InvalidProfile(f"the seccomp profile is invalid: {error}") from error
    return profile


def _validate_actions(profile: SeccompProfile) -> None:
    if profile.listener_path or profile.listener_metadata:
        raise ValueError("only a Localhost profile may set `listenerPath` or `listenerMetadata`")
    results = [(rule.action, rule.errno_ret) for rule in profile.syscalls or ()]
    for action, errno_ret in [(profile.default_action, profile.default_errno_ret), *results]:
        if action == "SCMP_ACT_NOTIFY":
            raise ValueError("only a Localhost profile may use SCMP_ACT_NOTIFY")
        # The filter also applies while the runtime drops privileges. With errno 0, the calls that
        # do so would be skipped and report success.
        value = errno.EPERM if errno_ret is None else errno_ret
        if action == "SCMP_ACT_ERRNO" and not 1 <= value <= _MAX_ERRNO:
            raise ValueError(f"SCMP_ACT_ERRNO has the errno {value}; expected 1 to {_MAX_ERRNO}")


def _validate_limits(profile: SeccompProfile) -> None:
    """Bound the work of each intersection with a base profile."""
    rules = profile.syscalls or []
    rule_counts = Counter(name for rule in rules for name in rule.names or ())
    condition_count = sum(len(rule.names or ()) * len(rule.args or ()) for rule in rules)
    values = (max(arg.value, arg.value_two) for rule in rules for arg in rule.args or ())
    for description, value, limit in (
        ("the number of system call names", rule_counts.total(), MAX_NAME_COUNT),
        ("the number of argument conditions", condition_count, MAX_CONDITION_COUNT),
        (
            "the number of rules for one system call",
            max(rule_counts.values(), default=0),
            MAX_RULES_PER_SYSCALL,
        ),
        ("an argument's value", max(values, default=0), MAX_VALUE),
    ):
        if value > limit:
            raise ValueError(f"{description} is {value}; the limit is {limit}")
