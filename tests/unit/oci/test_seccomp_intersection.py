"""The intersection of two profiles, checked on the programs that libseccomp compiles."""

import errno
import operator
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cri_shim.errors import InvalidProfile
from cri_shim.oci.seccomp import default
from cri_shim.oci.seccomp.intersection import intersect_profiles
from cri_shim.oci.spec import Seccomp, SeccompArgument, SeccompRule
from tests.unit.oci.seccomp_oracle import (
    ALLOW,
    ERRNO,
    OPERATORS,
    X86,
    X86_64,
    CompiledFilter,
    get_permissiveness,
)

BOTH_ARCHITECTURES = ("SCMP_ARCH_X86_64", "SCMP_ARCH_X86")
DEFAULT_PROFILE = default.build_profile(frozenset(), "x86_64")
# From the most permissive to the strictest.
ACTIONS = ["SCMP_ACT_ALLOW", "SCMP_ACT_LOG", "SCMP_ACT_ERRNO", "SCMP_ACT_KILL_PROCESS"]
VALUES = [0, 1, 2, 3, 5, 6, 9, 0xFFFFFFFF, 1 << 32, (1 << 32) + 5, (1 << 64) - 1]
SPEC_ALLOW = "SECCOMP_FILTER_FLAG_SPEC_ALLOW"
LOG_FLAG = "SECCOMP_FILTER_FLAG_LOG"


def build_rule(name, action, *conditions, errno_ret=None):
    """Each of `conditions` is an index, an operator's suffix and one or two values."""
    args = [SeccompArgument(index, f"SCMP_CMP_{op}", *values) for index, op, *values in conditions]
    return SeccompRule((name,), f"SCMP_ACT_{action}", args or None, errno_ret)


def build_profile(default_action, *rules, **fields):
    fields.setdefault("architectures", BOTH_ARCHITECTURES)
    return Seccomp(f"SCMP_ACT_{default_action}", syscalls=rules, **fields)


def compile_intersection(base, pulled):
    return CompiledFilter(intersect_profiles(base, pulled))


def matches_condition(condition, arguments):
    value = arguments[condition.index]
    if condition.op == "SCMP_CMP_MASKED_EQ":
        return value & condition.value == condition.value_two & condition.value
    return getattr(operator, condition.op[-2:].lower())(value, condition.value)


def get_strictest_action(profile, arguments):
    """Return the index in ACTIONS of the strictest rule of `profile` that matches `arguments`."""
    actions = [
        rule.action
        for rule in profile.syscalls
        if all(matches_condition(condition, arguments) for condition in rule.args)
    ]
    return max(map(ACTIONS.index, actions or [profile.default_action]))


def generate_profiles(names, values, max_index=1):
    values = st.sampled_from(values)
    actions = st.sampled_from(ACTIONS)
    conditions = st.builds(
        SeccompArgument, st.integers(0, max_index), st.sampled_from(OPERATORS), values, values
    )
    args = st.lists(conditions, max_size=2, unique_by=lambda condition: condition.index)
    rules = st.builds(SeccompRule, st.tuples(st.sampled_from(names)), actions, args)
    return st.builds(
        Seccomp, actions, st.just(BOTH_ARCHITECTURES), syscalls=st.lists(rules, max_size=3)
    )


@settings(max_examples=60)
@given(generate_profiles(["kill"], VALUES), generate_profiles(["kill"], VALUES))
def test_each_call_gets_the_stricter_of_the_two_actions(base, pulled):
    try:
        result = intersect_profiles(base, pulled)
    except InvalidProfile:
        return
    program = CompiledFilter(result)
    encoded_actions = [ALLOW, 0x7FFC0000, ERRNO | errno.EPERM, 0x80000000]
    for arguments in product([*VALUES, 4, 7, 10, (1 << 33) + 2], repeat=2):
        action = max(get_strictest_action(profile, arguments) for profile in (base, pulled))
        assert program.evaluate_call("kill", *arguments) == encoded_actions[action], arguments
        if result.architectures and max(arguments) < 1 << 32:
            actual = program.evaluate_call("kill", *arguments, architecture=X86)
            assert actual == encoded_actions[action], arguments


@settings(max_examples=100)
@given(*[generate_profiles(["socket", "connect", "socketcall"], [1, 2, 3], max_index=0)] * 2)
def test_socketcall_is_never_more_permissive_than_in_either_profile(base, pulled):
    try:
        sources = [CompiledFilter(base), CompiledFilter(pulled)]
    except OSError:  # The runtimes reject such a profile on its own.
        return
    program = compile_intersection(base, pulled)
    for arguments in product(range(5), repeat=2):
        actual, *limits = (
            get_permissiveness(item.evaluate_call("socketcall", *arguments, architecture=X86))
            for item in (program, *sources)
        )
        assert actual <= max(min(limits), 0), arguments  # 0 kills the thread


@pytest.mark.parametrize("pulled", [build_profile("ALLOW"), DEFAULT_PROFILE])
def test_profile_that_restricts_nothing_more_leaves_the_default_profile(pulled):
    expected = CompiledFilter(DEFAULT_PROFILE)
    actual = compile_intersection(DEFAULT_PROFILE, pulled)
    names = ["read", "mount", "clone", "clone3", "personality", "unshare", "keyctl"]
    calls = [*product(names, [X86_64, X86]), ("socket", X86_64), ("socketcall", X86)]
    values = [*range(48), 0x20008, 0x10000000, 0xFFFFFFFF]
    for (name, architecture), value in product(calls, values):
        assert actual.evaluate_call(name, value, architecture=architecture) == (
            expected.evaluate_call(name, value, architecture=architecture)
        ), (name, value)


def test_conditional_denial_is_subtracted_from_the_default_socket_families():
    denial = build_rule("socket", "ERRNO", (0, "EQ", 16), (2, "EQ", 9), errno_ret=errno.EINVAL)
    program = compile_intersection(DEFAULT_PROFILE, build_profile("ALLOW", denial))
    assert program.evaluate_call("socket", 16, 3, 9) == ERRNO | errno.EINVAL
    for family, protocol in product(range(50), (0, 8, 10)):
        is_allowed = family < 46 and family not in (38, 40)
        assert (program.evaluate_call("socket", family, 3, protocol) == ALLOW) == is_allowed


def test_inequalities_on_two_arguments_compile_correctly():
    rules = [
        build_rule("kill", "ERRNO", (0, "LE", 2), (1, "EQ", 5)),
        build_rule("kill", "ERRNO", (0, "GT", 1)),
    ]
    program = compile_intersection(DEFAULT_PROFILE, build_profile("ALLOW", *rules))
    for first, second in product(VALUES, repeat=2):
        is_allowed = first <= 1 and second != 5
        assert (program.evaluate_call("kill", first, second) == ALLOW) == is_allowed


def test_allowlist_keeps_the_errno_of_the_clone3_rule():
    pulled = build_profile("ERRNO", build_rule("mount", "ALLOW"), default_errno_ret=errno.EACCES)
    program = compile_intersection(DEFAULT_PROFILE, pulled)
    assert program.evaluate_call("clone3") == ERRNO | errno.ENOSYS
    assert program.evaluate_call("mount") == program.evaluate_call("read") == ERRNO | errno.EACCES


def test_conditions_on_one_index_are_alternatives():
    pulled = build_profile("ALLOW", build_rule("kill", "ERRNO", (1, "EQ", 9), (1, "EQ", 15)))
    program = compile_intersection(DEFAULT_PROFILE, pulled)
    denied = [number for number in range(32) if program.evaluate_call("kill", 1, number) != ALLOW]
    assert denied == [9, 15]


@pytest.mark.parametrize(
    ("pulled", "expected"),
    [
        (build_profile("ALLOW", build_rule("mkdir", "ERRNO")), list(BOTH_ARCHITECTURES)),
        (build_profile("ERRNO", build_rule("connect", "ALLOW")), list(BOTH_ARCHITECTURES)),
        (build_profile("ALLOW", architectures=None), None),
        (build_profile("ALLOW", architectures=["SCMP_ARCH_X32"]), None),
        (build_profile("ALLOW", build_rule("connect", "ERRNO")), None),
        (build_profile("ALLOW", build_rule("kill", "ERRNO", (0, "EQ", 1 << 32))), None),
    ],
)
def test_32_bit_abi_needs_both_profiles_and_rules_that_hold_for_it(pulled, expected):
    assert intersect_profiles(DEFAULT_PROFILE, pulled).architectures == expected


@pytest.mark.parametrize(
    ("base_flags", "pulled_flags", "expected"),
    [
        (None, None, None),
        ([], None, []),
        ([], [SPEC_ALLOW], []),
        (None, [LOG_FLAG], [LOG_FLAG]),
        ([SPEC_ALLOW, LOG_FLAG], [SPEC_ALLOW], [LOG_FLAG, SPEC_ALLOW]),
    ],
)
def test_spec_allow_flag_needs_both_profiles(base_flags, pulled_flags, expected):
    base = build_profile("ALLOW", flags=base_flags)
    assert intersect_profiles(base, build_profile("ALLOW", flags=pulled_flags)).flags == expected


def test_listener_of_the_base_is_kept_while_a_rule_notifies_it():
    base = build_profile("ALLOW", build_rule("mount", "NOTIFY"), listener_path="/agent")
    assert intersect_profiles(base, build_profile("LOG")).listener_path == "/agent"
    assert intersect_profiles(base, build_profile("ERRNO")).listener_path == ""


def test_conditions_that_need_too_many_rules_are_rejected():
    conditions = [(index, "MASKED_EQ", (1 << 64) - 1, 0) for index in range(6)]
    rules = [build_rule("kill", "ERRNO", condition) for condition in conditions]
    with pytest.raises(InvalidProfile, match="conditions on kill need more than 512 rules"):
        intersect_profiles(DEFAULT_PROFILE, build_profile("ALLOW", *rules))
