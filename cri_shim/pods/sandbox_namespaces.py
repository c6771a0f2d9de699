"""Creating and pinning a pod's namespaces, and setting its hostname and sysctls."""

import os
import subprocess
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest, InvalidSysctl, Unsupported
from cri_shim.linux import host_info, namespaces, netdev, process, syscalls
from cri_shim.linux.filesystem import closing_fd
from cri_shim.linux.namespaces import NamespaceType

type NamespacePaths = Mapping[NamespaceType, Path]

_NAMESPACE_BY_SYSCTL_PREFIX: dict[str, NamespaceType] = {
    "net/": "net",
    "fs/mqueue/": "ipc",
    "kernel/msg": "ipc",
    "kernel/sem": "ipc",
    "kernel/shm": "ipc",
    "kernel/domainname": "uts",
    "user/": "user",
}


def validate_pod_network(config: cri.PodSandboxConfig) -> None:
    """Raise InvalidRequest if `config.pod_network` is unknown, or conflicts with a host port."""
    if config.linux.security_context.namespace_options.network == cri.NODE:
        return  # The CRI requires that the field is ignored.
    if config.pod_network not in cri.PodNetwork.values():
        raise InvalidRequest(f"pod_network must be DEFAULT or ISOLATED, not {config.pod_network}")
    if config.pod_network == cri.POD_NETWORK_ISOLATED:
        for mapping in config.port_mappings:
            if mapping.host_port:
                raise InvalidRequest(
                    f"port_mappings has host_port {mapping.host_port}, but pod_network is ISOLATED"
                )


def create_with_user_namespace(
    pin_paths: NamespacePaths, uid_mapping: cri.IDMapping, gid_mapping: cri.IDMapping
) -> None:
    """Create and pin all namespaces in `pin_paths`, owned by a user namespace with these mappings.

    A child process does this, because a multithreaded process cannot create a user namespace.
    """
    initial_pin_paths: NamespacePaths = {
        namespace_type: path
        for namespace_type, path in pin_paths.items()
        if namespace_type != "ipc"
    }
    with _unshare_and_pin(initial_pin_paths) as pid:
        for name, mapping in (("uid_map", uid_mapping), ("gid_map", gid_mapping)):
            Path(f"/proc/{pid}/{name}").write_text(f"0 {mapping.host_id} {mapping.length}")
    if "ipc" in pin_paths:  # /dev/mqueue belongs to its creator, which must be the pod's root
        with _unshare_and_pin({"ipc": pin_paths["ipc"]}, "nsenter", f"--user={pin_paths['user']}"):
            pass


@contextmanager
def _unshare_and_pin(pin_paths: NamespacePaths, *command_prefix: str) -> Iterator[int]:
    """Yield the PID of a process in the new namespaces, which exits with the context."""
    command = [
        *command_prefix,
        "unshare",
        *(f"--{namespace_type}" for namespace_type in pin_paths),
        "cat",
    ]
    pipe = subprocess.PIPE
    environment = process.build_child_environment()
    with subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=pipe, env=environment) as cat:
        assert cat.stdin and cat.stdout and cat.stderr
        with suppress(BrokenPipeError):
            cat.stdin.write(b".")
        if not cat.stdout.read(1):  # The echoed byte shows that the namespaces exist.
            raise Unsupported(f"cannot create a user namespace: {os.fsdecode(cat.stderr.read())}")
        for namespace_type, path in pin_paths.items():
            namespaces.pin_namespace(f"/proc/{cat.pid}/ns/{namespace_type}", path)
        yield cat.pid


def configure_namespaces(
    pin_paths: NamespacePaths,
    hostname: str,
    sysctls: Mapping[str, str],
    *,
    is_network_isolated: bool,
) -> None:
    """Create the missing namespaces in `pin_paths`, and set `hostname` and `sysctls` in them.

    The network provider has set up the network namespace, unless `is_network_isolated`.
    The calling thread stays in the namespaces, so call through `run_in_dedicated_thread`.
    """
    for namespace_type, path in pin_paths.items():
        if namespace_type == "user":
            continue
        if (namespace_type == "net" and not is_network_isolated) or "user" in pin_paths:
            namespaces.enter_namespace(path)
        else:
            namespaces.create_namespace(namespace_type, path)
    if is_network_isolated:
        netdev.set_link_up("lo")
    if "uts" in pin_paths:
        syscalls.sethostname(hostname.encode())
    for name, value in sysctls.items():
        try:
            _set_sysctl(f"/proc/sys/{name}", value, pin_paths.get("user"))
        except OSError as error:
            dotted = name.replace("/", ".")
            raise InvalidSysctl(f"cannot set sysctl {dotted} to {value!r}: {error}") from error


def _set_sysctl(path: str, value: str, user_namespace: Path | None) -> None:
    if not user_namespace or (path.startswith("/proc/sys/net/") and "group" not in path):
        with closing_fd(os.open(path, os.O_WRONLY)) as fd:
            os.write(fd, value.encode() + b"\n")
        return
    # The others require the namespace's root user, or map IDs by the writer's user namespace.
    command = ["nsenter", f"--user={user_namespace}", "tee", path]
    result = process.run_process_sync(command, stdin=value.encode() + b"\n")
    if result.exit_code:
        raise OSError(os.fsdecode(result.stderr).strip())


def resolve_sysctls(
    requested: Mapping[str, str], pod_namespaces: Collection[NamespaceType]
) -> dict[str, str]:
    """Return the defaults, then the `requested` sysctls, by path below /proc/sys.

    Raise InvalidSysctl for a sysctl that is not confined to one of `pod_namespaces`.
    """
    values = {}
    if "net" in pod_namespaces:
        values["net/ipv4/ip_unprivileged_port_start"] = "0"
        # In a user namespace, the range would include unmapped groups.
        if "user" not in pod_namespaces and not host_info.is_in_user_namespace():
            values["net/ipv4/ping_group_range"] = "0 2147483647"
    for name, value in sorted(requested.items()):
        path = _convert_sysctl_name_to_path(name)
        namespace_type = next(
            (
                owner
                for prefix, owner in _NAMESPACE_BY_SYSCTL_PREFIX.items()
                if path.startswith(prefix)
            ),
            None,
        )
        if namespace_type is None or "\0" in path or {"", ".", ".."} & set(path.split("/")):
            raise InvalidSysctl(f"sysctl {name!r} does not belong to a namespace of the pod")
        if namespace_type not in pod_namespaces:
            raise InvalidSysctl(
                f"sysctl {name!r} would change the node's {namespace_type} namespace"
            )
        values[path] = value
    return values


def _convert_sysctl_name_to_path(name: str) -> str:
    """With dots as separators, a slash stands for a dot, as in net.ipv4.conf.eth0/100.rp_filter."""
    dotted = "." in name.partition("/")[0]
    return name.translate(str.maketrans("./", "/.")) if dotted else name
