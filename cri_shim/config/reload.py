"""Which keys a reload applies, and which need a restart."""

from msgspec import structs

from cri_shim.config.sections import ConfigSection

_RELOADABLE_KEYS = {
    "admission",
    "containers",
    "default_handler",
    "handlers",
    "hosts_dir",
    "log_level",
    "pods",
    "pull",
    "runtime",
    "stats",
}
_RESTART_ONLY_KEYS = {"pull.preload_dir", "pull.prepull", "stats.cadvisor"}


def is_reloadable(key: str) -> bool:
    """Return whether SIGHUP applies `key`, such as `pull.max_layers`."""
    return key.partition(".")[0] in _RELOADABLE_KEYS and key not in _RESTART_ONLY_KEYS


def list_changed_keys[S: ConfigSection](old: S, new: S, prefix: str = "") -> list[str]:
    """Return the dotted keys whose values differ between `old` and `new`, after `prefix`."""
    keys = []
    for name in old.__struct_fields__:
        old_value = getattr(old, name)
        new_value = getattr(new, name)
        if isinstance(old_value, ConfigSection):
            keys += list_changed_keys(old_value, new_value, f"{prefix}{name}.")
        elif old_value != new_value:
            keys.append(prefix + name)
    return keys


def apply_reloadable_keys[S: ConfigSection](old: S, new: S, prefix: str = "") -> S:
    """Return `old` with the reloadable values of `new`. `prefix` is the section's key path."""
    values = {}
    for name in old.__struct_fields__:
        old_value = getattr(old, name)
        new_value = getattr(new, name)
        if isinstance(old_value, ConfigSection):
            values[name] = apply_reloadable_keys(old_value, new_value, f"{prefix}{name}.")
        elif is_reloadable(prefix + name):
            values[name] = new_value
    return structs.replace(old, **values)
