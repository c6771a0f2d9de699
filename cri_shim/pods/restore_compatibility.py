"""Comparing a checkpointed container's OCI spec with the one that a restore requests.

CRIU restores the credentials, filters and mount table of the checkpoint. A request for others
would have no effect, although admission has judged that request, so it is rejected.
"""

from collections.abc import Collection, Mapping
from typing import Any

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest
from cri_shim.oci.spec import Spec

_NODE_VARIABLES = ("HOSTNAME",)  # The runtime sets it from the pod's hostname.


def require_compatible_spec(
    config: cri.ContainerConfig, requested: Spec, checkpointed: Spec
) -> None:
    """Raise InvalidRequest if `requested`, the spec for `config`, conflicts with `checkpointed`.

    The error names no value, because arguments and variables may be secrets.
    """
    # The default ulimits depend on the node, so only the requested ones are compared.
    ulimit_names = {limit.name for limit in config.linux.security_context.ulimits}
    expected_settings = _list_fixed_settings(checkpointed, ulimit_names)
    differences = []
    for setting, value in _list_fixed_settings(requested, ulimit_names).items():
        expected_value = expected_settings[setting]
        if value == expected_value:
            continue
        if isinstance(value, Mapping):
            keys = value.keys() | expected_value.keys()
            changed_keys = sorted(key for key in keys if value.get(key) != expected_value.get(key))
            differences.append(f"{setting} ({', '.join(map(repr, changed_keys))})")
        else:
            differences.append(setting)
    if differences:
        raise InvalidRequest(
            f"container {config.metadata.name!r} differs from its checkpoint in: "
            + ", ".join(differences)
        )


def _list_fixed_settings(spec: Spec, ulimit_names: Collection[str]) -> dict[str, Any]:
    """Return the settings of `spec` that CRIU restores, by the names of the CRI's fields."""
    process = spec.process
    linux = spec.linux
    variables = (entry.partition("=") for entry in process.env)
    capabilities = process.capabilities
    rlimits = {limit.type: limit for limit in process.rlimits}
    return {
        "command or args": process.args,
        "working_dir": process.cwd,
        "envs": {name: value for name, _, value in variables if name not in _NODE_VARIABLES},
        "tty": bool(process.terminal),
        "run_as_user": process.user.uid,
        "run_as_group": process.user.gid,
        "supplemental_groups": set(process.user.additional_gids),
        "capabilities": [
            set(capabilities.bounding),
            set(capabilities.permitted),
            set(capabilities.ambient),
        ],
        "no_new_privs": process.no_new_privileges,
        "ulimits": {name: rlimits.get(f"RLIMIT_{name.upper()}") for name in ulimit_names},
        "seccomp": linux.seccomp,
        "apparmor": process.apparmor_profile,
        "selinux_options": process.selinux_label,
        "readonly_rootfs": spec.root.readonly,
        "masked_paths": set(linux.masked_paths or ()),
        "readonly_paths": set(linux.readonly_paths or ()),
        "namespace_options": {entry.type: bool(entry.path) for entry in linux.namespaces},
        "mounts": {mount.destination: (mount.type, set(mount.options)) for mount in spec.mounts},
        "devices": {
            device.path: (device.type, device.major, device.minor) for device in linux.devices or ()
        },
    }
