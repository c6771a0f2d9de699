"""Converting the NRI settings whose names in containerd and CRI-O differ only by a prefix."""

from cri_shim.cli.convert.settings import Conversion, KeyPath, convert_timeout

_VALIDATOR_SWITCHES = {
    "reject_oci_hook_adjustment": "reject_hooks",
    "reject_namespace_adjustment": "reject_namespaces",
    "reject_sysctl_adjustment": "reject_sysctls",
    "reject_runtime_default_seccomp_adjustment": "reject_default_seccomp",
    "reject_custom_seccomp_adjustment": "reject_custom_seccomp",
    "reject_unconfined_seccomp_adjustment": "reject_unconfined_seccomp",
}


def convert_nri_timeouts(conversion: Conversion, table: KeyPath, *, key_prefix: str) -> None:
    """Copy the timeouts in `table`, whose names start with `key_prefix`, in `conversion`."""
    for name in ("registration_timeout", "request_timeout"):
        key = (*table, f"{key_prefix}plugin_{name}")
        conversion.copy_value(key, str, ("nri", name), convert_timeout)


def convert_nri_validator(conversion: Conversion, enable_key: KeyPath, *, key_prefix: str) -> None:
    """Copy the keys beside `enable_key` that start with `key_prefix`, if it is true."""
    if not conversion.take_value(enable_key, bool):
        return
    conversion.copy_value(enable_key, bool, "nri.validator.enabled")
    keys: list[tuple[str, type, str]] = [
        *((name, bool, target) for name, target in _VALIDATOR_SWITCHES.items()),
        ("required_plugins", list[str], "required_plugins"),
        ("tolerate_missing_plugins_annotation", str, "tolerate_missing_annotation"),
    ]
    for name, value_type, target in keys:
        key = (*enable_key[:-1], key_prefix + name)
        conversion.copy_value(key, value_type, ("nri", "validator", target))
