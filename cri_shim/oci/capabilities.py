"""The capability sets of a container's process."""

from collections.abc import Iterable, Set

lazy import structlog  # the `config` commands log nothing

from cri_shim.errors import InvalidRequest, Unsupported
from cri_shim.oci.spec import Capabilities
lazy from cri_shim.api import cri_pb2 as cri  # validating a configuration needs no protobuf

# The index of each name is its bit number.
CAPABILITY_NAMES = tuple(
    f"CAP_{name}"
    for name in """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO
    SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME
    SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG
    WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE
    """.split()  # noqa: SIM905
)
_ALL = "CAP_ALL"
_PLACEHOLDERS = ("CAP_NONE", "CAP_")  # manifests write NONE or "" for an empty list


def decode_mask(mask: int) -> frozenset[str]:
    """Return the names of the capabilities whose bits are set in `mask`."""
    return frozenset(name for bit, name in enumerate(CAPABILITY_NAMES) if mask >> bit & 1)


def parse_capabilities(names: Iterable[str], field_name: str, *, strict: bool = True) -> set[str]:
    """Return `names`, which may have any case and no prefix, in the form CAP_NAME.

    An unknown name raises `InvalidRequest`, naming `field_name`. Without `strict` it is logged and
    skipped, as under containerd.
    """
    parsed = set()
    for original in names:
        name = _normalize_name(original)
        if name in CAPABILITY_NAMES or name == _ALL:
            parsed.add(name)
        elif name in _PLACEHOLDERS:
            continue
        elif strict:
            raise InvalidRequest(f"{field_name}: {original!r} is not a capability")
        else:
            structlog.get_logger().warning(
                "unknown capability ignored", field=field_name, capability=original[:100]
            )
    return parsed


def resolve_capabilities(
    security: cri.LinuxContainerSecurityContext, default: Set[str], available: Set[str]
) -> Capabilities:
    """Apply the additions and drops in `security` to `default`.

    Raise `Unsupported` if the result is not a subset of `available`.
    """
    requested = security.capabilities
    add = parse_capabilities(requested.add_capabilities, "add_capabilities", strict=False)
    ambient = parse_capabilities(
        requested.add_ambient_capabilities, "add_ambient_capabilities", strict=False
    )
    # A misspelled drop would leave a capability in effect, unless ALL is dropped too.
    drops_all = _ALL in map(_normalize_name, requested.drop_capabilities)
    drop = parse_capabilities(
        requested.drop_capabilities, "drop_capabilities", strict=not drops_all
    )
    if _ALL in ambient:
        raise InvalidRequest("add_ambient_capabilities: name each capability instead of ALL")
    if security.privileged:
        held = set(available)
    else:
        base = available if _ALL in add or _ALL in default else default & available
        held = ((add | ambient) if _ALL in drop else (add | ambient | base)) - drop - {_ALL}
    if missing := held - available:
        raise Unsupported(
            f"cannot grant {', '.join(sorted(missing))}: the daemon or the sandbox lacks it"
        )
    return build_capability_sets(held, ambient & held)


def build_capability_sets(held: Set[str], ambient: Set[str] = frozenset()) -> Capabilities:
    """Return the sets for `held`. Only those in `ambient` are also inheritable and ambient."""
    return Capabilities(
        bounding=sorted(held),
        effective=sorted(held),
        permitted=sorted(held),
        inheritable=sorted(ambient),
        ambient=sorted(ambient),
    )


def _normalize_name(name: str) -> str:
    return "CAP_" + name.strip().upper().removeprefix("CAP_")
