"""Localhost profiles: the OCI format, with the conditions that Docker's format adds to it."""

import errno
import os
import re
from collections.abc import Set
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from cri_shim.errors import InvalidProfile
from cri_shim.linux.host_info import get_kernel_version, parse_kernel_version
from cri_shim.oci import config_files
from cri_shim.oci.config_decoding import decode_json_config
from cri_shim.oci.spec import Seccomp, SeccompArgument, SeccompRule

Action = Literal[
    "SCMP_ACT_ALLOW",
    "SCMP_ACT_ERRNO",
    "SCMP_ACT_KILL",
    "SCMP_ACT_KILL_PROCESS",
    "SCMP_ACT_KILL_THREAD",
    "SCMP_ACT_LOG",
    "SCMP_ACT_NOTIFY",
    "SCMP_ACT_TRACE",
    "SCMP_ACT_TRAP",
]
Comparison = Literal[
    "SCMP_CMP_EQ",
    "SCMP_CMP_GE",
    "SCMP_CMP_GT",
    "SCMP_CMP_LE",
    "SCMP_CMP_LT",
    "SCMP_CMP_MASKED_EQ",
    "SCMP_CMP_NE",
]
Flag = Literal[
    "SECCOMP_FILTER_FLAG_LOG",
    "SECCOMP_FILTER_FLAG_SPEC_ALLOW",
    "SECCOMP_FILTER_FLAG_TSYNC",
    "SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV",
]
Architecture = Annotated[str, Meta(pattern=r"^SCMP_ARCH_[A-Z0-9_]+$")]
Unsigned = Annotated[int, Meta(ge=0)]

_SYSCALL_NAME = re.compile("[a-z0-9_]*")
# For each machine: its name in `architectures`, and its names in `arches`.
_MACHINES = {
    "x86_64": ("SCMP_ARCH_X86_64", {"amd64", "x86_64"}),
    "aarch64": ("SCMP_ARCH_AARCH64", {"arm64", "aarch64"}),
}


class RuleMatchInput(NamedTuple):
    """The properties of a process and its node that a rule's conditions test."""

    capabilities: Set[str]
    machine: str
    kernel_version: tuple[int, int]


class _ProfileStruct(msgspec.Struct, rename="camel", kw_only=True):
    """The JSON naming of every type in a profile."""


class SyscallArgument(_ProfileStruct):
    """An entry of a rule's `args`."""

    op: Comparison
    index: Annotated[int, Meta(ge=0, le=5)] = 0
    value: Unsigned = 0
    value_two: Unsigned = 0


class RuleCondition(_ProfileStruct):
    """A rule's `includes` or `excludes`."""

    caps: list[str] | None = None
    arches: list[str] | None = None
    min_kernel: Annotated[str, Meta(pattern=r"^(\d{1,4}\.\d{1,4}.*)?$")] | None = None

    def evaluate_conditions(self, target: RuleMatchInput) -> list[bool]:
        """Return whether `target` satisfies each condition that is set."""
        results = [name in target.capabilities for name in self.caps or ()]
        if self.arches:
            results.append(not _MACHINES[target.machine][1].isdisjoint(self.arches))
        if self.min_kernel:
            results.append(target.kernel_version >= parse_kernel_version(self.min_kernel))
        return results


class SyscallRule(_ProfileStruct):
    """An entry of `syscalls`."""

    action: Action
    names: list[str] | None = None
    name: str | None = None
    args: list[SyscallArgument] | None = None
    errno_ret: Unsigned | None = None
    errno: str | None = None
    includes: RuleCondition | None = None
    excludes: RuleCondition | None = None

    def __post_init__(self) -> None:
        if self.name and self.names:
            raise ValueError("a rule has both `name` and `names`")
        has_names = self.names is not None
        names = [self.name] if self.name else self.names or []
        self.names = [name for name in names if _SYSCALL_NAME.fullmatch(name)]
        # The runtime skips a name that it does not know, which would disable any other rule.
        if self.action != "SCMP_ACT_ALLOW":
            if self.name is None and not has_names:
                raise ValueError("a rule has no `names`")
            if invalid := set(names) - set(self.names):
                raise ValueError(f"`names` has {min(invalid)!r}; expected a system call name")
        self.errno_ret = _parse_errno(self.errno, self.errno_ret)

    def applies_to(self, target: RuleMatchInput) -> bool:
        """Return whether `target` satisfies all of `includes` and none of `excludes`."""
        included = self.includes is None or all(self.includes.evaluate_conditions(target))
        excluded = self.excludes is not None and any(self.excludes.evaluate_conditions(target))
        return bool(self.names) and included and not excluded

    def to_spec(self) -> SeccompRule:
        """Return the rule in the OCI format, without its conditions."""
        args = [
            SeccompArgument(arg.index, arg.op, arg.value, arg.value_two) for arg in self.args or ()
        ]
        return SeccompRule(self.names or (), self.action, args or None, self.errno_ret)


class ArchitectureMap(_ProfileStruct):
    """An entry of `archMap`."""

    architecture: Architecture
    sub_architectures: list[Architecture] | None = None


class SeccompProfile(_ProfileStruct):
    """The top level of a profile file."""

    default_action: Action
    default_errno_ret: Unsigned | None = None
    default_errno: str | None = None
    architectures: list[Architecture] | None = None
    arch_map: list[ArchitectureMap] | None = None
    flags: list[Flag] | None = None
    listener_path: str | None = None
    listener_metadata: str | None = None
    syscalls: list[SyscallRule] | None = None

    def __post_init__(self) -> None:
        if self.architectures and self.arch_map:
            raise ValueError("the profile has both `architectures` and `archMap`")
        self.default_errno_ret = _parse_errno(self.default_errno, self.default_errno_ret)

    def to_spec(self, target: RuleMatchInput) -> Seccomp:
        """Return the profile in the OCI format, with the rules that apply to `target`."""
        architectures = self.architectures or [
            name
            for family in self.arch_map or ()
            if family.architecture == _MACHINES[target.machine][0]
            for name in (family.architecture, *(family.sub_architectures or ()))
        ]
        rules = [rule.to_spec() for rule in self.syscalls or () if rule.applies_to(target)]
        return Seccomp(
            default_action=self.default_action,
            architectures=architectures or None,
            listener_path=self.listener_path or "",
            listener_metadata=self.listener_metadata or "",
            syscalls=rules or None,
            default_errno_ret=self.default_errno_ret,
            flags=self.flags,
        )


def decode_profile(data: bytes) -> SeccompProfile:
    """Decode `data`, the content of a profile file."""
    return decode_json_config(data, SeccompProfile)


def load_profile(path: Path, capabilities: Set[str]) -> Seccomp:
    """Load the profile at `path` for a process with `capabilities`, or raise `InvalidProfile`."""
    try:
        document = config_files.load_config_file(path, decode_profile)
    except config_files.InvalidConfigFile as error:
        raise InvalidProfile(f"cannot load the seccomp profile {error}") from error
    return resolve_profile(document, capabilities)


def resolve_profile(document: SeccompProfile, capabilities: Set[str]) -> Seccomp:
    """Return the rules of `document` that apply on this node to a process with `capabilities`."""
    return document.to_spec(RuleMatchInput(capabilities, os.uname().machine, get_kernel_version()))


def _parse_errno(name: str | None, number: int | None) -> int | None:
    if not name:
        return number
    value = int(name) if name.isdecimal() else getattr(errno, name, None)
    if not isinstance(value, int):
        raise ValueError(f"{name!r} is not an errno")
    return value
