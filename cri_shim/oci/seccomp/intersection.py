"""The intersection of a pulled profile with its base: one filter that allows what both allow.

An OCI runtime installs only one filter. libseccomp resolves overlapping rules by their shape and
order, so rules with different actions never overlap in the result.
"""

import errno
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from cri_shim.errors import InvalidProfile
from cri_shim.oci.seccomp import argument_sets
from cri_shim.oci.seccomp.argument_sets import ALL_CALLS, Region
from cri_shim.oci.spec import Seccomp, SeccompRule

MAX_REGIONS_PER_SYSCALL = 512
_ERRNO_ACTION = "SCMP_ACT_ERRNO"
# The kernel's precedence among stacked filters, from the lowest to the highest.
_ACTIONS = (
    "SCMP_ACT_ALLOW",
    "SCMP_ACT_LOG",
    "SCMP_ACT_TRACE",
    "SCMP_ACT_NOTIFY",
    _ERRNO_ACTION,
    "SCMP_ACT_TRAP",
    "SCMP_ACT_KILL",
    "SCMP_ACT_KILL_PROCESS",
)
_SPEC_ALLOW_FLAG = "SECCOMP_FILTER_FLAG_SPEC_ALLOW"
_LOG_FLAG = "SECCOMP_FILTER_FLAG_LOG"
_MAX_32_BIT_VALUE = (1 << 32) - 1
# On 32-bit x86, libseccomp applies a rule for one of these calls to its multiplexer too.
_MULTIPLEXED_SYSCALLS = {
    "socketcall": """
        socket bind connect listen accept accept4 getsockname getpeername socketpair shutdown
        send sendto sendmsg sendmmsg recv recvfrom recvmsg recvmmsg setsockopt getsockopt
    """,
    "ipc": "semop semget semctl semtimedop msgsnd msgrcv msgget msgctl shmat shmdt shmget shmctl",
}


class _Verdict(NamedTuple):
    """What a filter does with a call. `precedence` is an index into `_ACTIONS`."""

    precedence: int
    errno_ret: int | None


class _Case(NamedTuple):
    """The calls in `region` get `verdict`: from a rule if `is_explicit`, else by default."""

    region: Region
    verdict: _Verdict
    is_explicit: bool


class _Filter:
    """The rules of `profile`, by system call."""

    def __init__(self, profile: Seccomp) -> None:
        self.default = _parse_verdict(profile.default_action, profile.default_errno_ret)
        self.rules: dict[str, list[SeccompRule]] = defaultdict(list)
        for rule in profile.syscalls or ():
            for name in rule.names:
                self.rules[name].append(rule)

    def list_cases(self, name: str) -> list[_Case]:
        """Cover all calls of `name`. Where rules overlap, the strictest one applies."""
        regions_by_verdict: dict[_Verdict, list[Region]] = defaultdict(list)
        for rule in self.rules.get(name, ()):
            verdict = _parse_verdict(rule.action, rule.errno_ret)
            regions_by_verdict[verdict] += argument_sets.parse_conditions(list(rule.args or ()))
        cases: list[_Case] = []
        covered: list[Region] = []
        for verdict in sorted(regions_by_verdict, key=lambda verdict: -verdict.precedence):
            regions = regions_by_verdict[verdict]
            if ALL_CALLS in regions:
                regions = [ALL_CALLS]
            uncovered = _subtract_regions(name, regions, covered)
            cases += [_Case(region, verdict, is_explicit=True) for region in uncovered]
            covered = _limit_list(name, covered + regions)
        uncovered = _subtract_regions(name, [ALL_CALLS], covered)
        cases += [_Case(region, self.default, is_explicit=False) for region in uncovered]
        return _limit_list(name, cases)

    def list_multiplexed_precedences(self, multiplexer: str, name: str) -> list[int]:
        """Return the precedences that a call of `name` through `multiplexer` could get."""
        precedences = []
        for syscall in (multiplexer, name):
            rules = [
                (verdict.precedence, bool(rule.args))
                for rule in self.rules.get(syscall, ())
                if (verdict := _parse_verdict(rule.action, rule.errno_ret)) != self.default
            ]
            precedences += [precedence for precedence, _ in rules]
            if not all(is_conditional for _, is_conditional in rules):
                return precedences
        return [*precedences, self.default.precedence]


def intersect_profiles(base: Seccomp, pulled: Seccomp) -> Seccomp:
    """Return a profile that gives each call the stricter action of `base` and `pulled`.

    Raise `InvalidProfile` if the conditions on one system call need too many rules.
    """
    base_filter = _Filter(base)
    pulled_filter = _Filter(pulled)
    default = max(pulled_filter.default, base_filter.default, key=lambda item: item.precedence)
    unconditional_names: dict[_Verdict, list[str]] = defaultdict(list)
    rules: list[SeccompRule] = []
    for name in dict.fromkeys([*base_filter.rules, *pulled_filter.rules, "prctl"]):
        cases = _limit_list(name, _intersect_cases(name, base_filter, pulled_filter, default))
        if len({case.verdict for case in cases}) > 1:
            rules += _limit_list(name, _build_conditional_rules(name, cases, default))
        elif cases[0].verdict != default:
            unconditional_names[cases[0].verdict].append(name)
    rules += [
        SeccompRule(names, _ACTIONS[verdict.precedence], errno_ret=verdict.errno_ret)
        for verdict, names in unconditional_names.items()
    ]
    has_listener = any(rule.action == "SCMP_ACT_NOTIFY" for rule in rules)
    architectures = [
        name for name in base.architectures or () if name in (pulled.architectures or ())
    ]
    result = Seccomp(
        default_action=_ACTIONS[default.precedence],
        default_errno_ret=default.errno_ret,
        architectures=architectures or None,
        syscalls=rules or None,
        flags=_intersect_flags(base.flags, pulled.flags),
        listener_path=base.listener_path if has_listener else "",
        listener_metadata=base.listener_metadata if has_listener else "",
    )
    if any(map(_has_64_bit_values, (base, pulled, result))) or (
        "SCMP_ARCH_X86" in architectures
        and _has_multiplexer_bypass(_Filter(result), base_filter, pulled_filter)
    ):
        return replace(result, architectures=None)  # A call through a 32-bit ABI is then fatal.
    return result


def _parse_verdict(action: str, errno_ret: int | None) -> _Verdict:
    precedence = _ACTIONS.index(action.removesuffix("_THREAD"))
    if action not in (_ERRNO_ACTION, "SCMP_ACT_TRACE"):
        return _Verdict(precedence, None)
    return _Verdict(precedence, errno.EPERM if errno_ret is None else errno_ret)


def _intersect_cases(
    name: str, base: _Filter, pulled: _Filter, default: _Verdict
) -> Iterator[_Case]:
    """Yield the cases of `name` in a filter whose default verdict is `default`."""
    base_cases = base.list_cases(name)
    for pulled_case in pulled.list_cases(name):
        for base_case in base_cases:
            if region := argument_sets.intersect_regions(pulled_case.region, base_case.region):
                # A rule's errno has priority over a default's: clone3 must fail with ENOSYS.
                _, verdict, is_explicit = max(
                    (pulled_case, base_case),
                    key=lambda case: (case.verdict.precedence, case.is_explicit),
                )
                if not is_explicit and verdict.precedence == default.precedence:
                    verdict = default
                # The runtimes read EINVAL from PR_CAPBSET_DROP as "no such capability", and would
                # start the container with its whole bounding set.
                if name == "prctl" and verdict.errno_ret == errno.EINVAL:
                    verdict = verdict._replace(errno_ret=errno.EPERM)
                yield _Case(region, verdict, is_explicit)


def _build_conditional_rules(
    name: str, cases: list[_Case], default: _Verdict
) -> Iterator[SeccompRule]:
    verdicts = {case.region: case.verdict for case in cases if case.verdict != default}
    # libseccomp 2.5 miscompiles inequalities, or loops forever, once the rules of one system call
    # compare more than one argument.
    indexes = set().union(*map(argument_sets.list_constrained_indexes, verdicts))
    for region, verdict in verdicts.items():
        is_redundant = any(
            other != region and argument_sets.intersect_regions(region, other) == region
            for other in verdicts
        )
        if not is_redundant:
            action = _ACTIONS[verdict.precedence]
            for conditions in argument_sets.iterate_conditions(region, use_ranges=len(indexes) < 2):
                yield SeccompRule((name,), action, conditions or None, verdict.errno_ret)


def _subtract_regions(name: str, regions: list[Region], excluded: list[Region]) -> list[Region]:
    for excluded_region in excluded:
        remainders = (
            remainder
            for region in regions
            for remainder in argument_sets.subtract_region(region, excluded_region)
        )
        regions = _limit_list(name, remainders)
    return regions


def _limit_list[T](name: str, items: Iterable[T]) -> list[T]:
    """Return `items`, the regions or rules of the system call `name`, unless there are too many."""
    result = list(islice(items, MAX_REGIONS_PER_SYSCALL + 1))
    if len(result) > MAX_REGIONS_PER_SYSCALL:
        raise InvalidProfile(
            f"cannot intersect the seccomp profile with its base: the conditions on {name} "
            f"need more than {MAX_REGIONS_PER_SYSCALL} rules"
        )
    return result


def _intersect_flags(base: Sequence[str] | None, pulled: Sequence[str] | None) -> list[str] | None:
    """SPEC_ALLOW disables a mitigation, so it needs both. The runtimes set it if flags are None."""
    if base is None and pulled is None:
        return None
    flags = {_SPEC_ALLOW_FLAG} if base is None else set(base)
    if pulled is not None and _SPEC_ALLOW_FLAG not in pulled:
        flags.discard(_SPEC_ALLOW_FLAG)
    return sorted(flags | {_LOG_FLAG}.intersection(pulled or ()))


def _has_64_bit_values(profile: Seccomp) -> bool:
    """For a 32-bit ABI, libseccomp truncates such a value, so its rule matches other calls."""
    return any(
        ((arg.value_two or 0) if arg.op == "SCMP_CMP_MASKED_EQ" else arg.value) > _MAX_32_BIT_VALUE
        for rule in profile.syscalls or ()
        for arg in rule.args or ()
    )


def _has_multiplexer_bypass(result: _Filter, *sources: _Filter) -> bool:
    """Whether `result` could be less strict than one of `sources` for a multiplexed call."""
    return any(
        min(result.list_multiplexed_precedences(multiplexer, name))
        < max(source.list_multiplexed_precedences(multiplexer, name))
        for multiplexer, names in _MULTIPLEXED_SYSCALLS.items()
        for name in names.split()
        for source in sources
    )
