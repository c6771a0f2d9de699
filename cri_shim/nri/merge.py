"""Merging the adjustments and updates that plugins return for one event. It performs no I/O."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cri_shim.api import nri_pb2 as nri
from cri_shim.nri.errors import NriConflict, NriPluginFailed
from cri_shim.nri.resources import overlay_resources
from cri_shim.oci.spec import normalize_container_path

REMOVAL_PREFIX = "-"

_CLAIMED_RESOURCES = {
    "memory": {
        "limit": nri.FIELD_MEM_LIMIT,
        "reservation": nri.FIELD_MEM_RESERVATION,
        "swap": nri.FIELD_MEM_SWAP_LIMIT,
        "kernel": nri.FIELD_MEM_KERNEL_LIMIT,
        "kernel_tcp": nri.FIELD_MEM_TCP_LIMIT,
        "swappiness": nri.FIELD_MEM_SWAPPINESS,
        "disable_oom_killer": nri.FIELD_MEM_DISABLE_OOM_KILLER,
        "use_hierarchy": nri.FIELD_MEM_USE_HIERARCHY,
    },
    "cpu": {
        "shares": nri.FIELD_CPU_SHARES,
        "quota": nri.FIELD_CPU_QUOTA,
        "period": nri.FIELD_CPU_PERIOD,
        "realtime_runtime": nri.FIELD_CPU_REALTIME_RUNTIME,
        "realtime_period": nri.FIELD_CPU_REALTIME_PERIOD,
        "cpus": nri.FIELD_CPU_SET_CPUS,
        "mems": nri.FIELD_CPU_SET_MEMS,
    },
}
_CLAIMED_RESOURCE_VALUES = {
    "pids": nri.FIELD_PIDS_LIMIT,
    "blockio_class": nri.FIELD_BLOCKIO_CLASS,
    "rdt_class": nri.FIELD_RDT_CLASS,
}
_CLAIMED_LINUX_VALUES = {
    "cgroups_path": nri.FIELD_CGROUPS_PATH,
    "oom_score_adj": nri.FIELD_OOM_SCORE_ADJ,
    "io_priority": nri.FIELD_IO_PRIORITY,
    "seccomp_policy": nri.FIELD_SECCOMP_POLICY,
    "scheduler": nri.FIELD_LINUX_SCHED,
    "memory_policy": nri.FIELD_MEMORY_POLICY,
}
_CLAIMED_RDT_VALUES = {
    "clos_id": nri.FIELD_RDT_CLOS_ID,
    "schemata": nri.FIELD_RDT_SCHEMATA,
    "enable_monitoring": nri.FIELD_RDT_ENABLE_MONITORING,
}

type Claim = tuple[int, str | None]
"""A `Field` number, and the key within it if it has keys."""


class ClaimTable:
    """Which plugin has set each field of one container."""

    def __init__(self) -> None:
        self.owners: dict[Claim, str] = {}

    def add_claims(self, claims: Iterable[Claim], plugin: str) -> None:
        """Give all `claims` to `plugin`. Raise `NriConflict`, and give none, if one is taken."""
        claims = list(claims)
        for claim in claims:
            owner = self.owners.get(claim)
            if owner not in (None, REMOVAL_PREFIX + plugin):
                field, key = claim
                field_name = nri.Field.Name(field).removeprefix("FIELD_").lower()
                raise NriConflict(
                    f"the NRI plugins {self.owners[claim].removeprefix(REMOVAL_PREFIX)} and"
                    f" {plugin} both set {field_name}{'' if key is None else f' {key[:200]!r}'}"
                )
        self.owners |= dict.fromkeys(claims, plugin)

    def clear_claim(self, claim: Claim, plugin: str) -> None:
        """If `claim` is taken, let only `plugin` take it again."""
        if claim in self.owners:
            self.owners[claim] = REMOVAL_PREFIX + plugin

    def list_owners(self, field: int) -> list[str]:
        """Return the owners of `field`, or of any key in it."""
        return sorted({owner for claim, owner in self.owners.items() if claim[0] == field})


class UpdateMerger:
    """The merged updates of one event. `created_id` is a container that must not be updated."""

    def __init__(self, created_id: str | None = None) -> None:
        self._created_id = created_id
        self.claims: dict[str, ClaimTable] = {}
        self.updates: dict[str, nri.ContainerUpdate] = {}

    def add_updates(self, updates: Sequence[nri.ContainerUpdate], plugin: str) -> None:
        """Merge the `updates` of `plugin`. A conflicting one with `ignore_failure` is dropped."""
        for update in updates:
            container_id = update.container_id
            if container_id == self._created_id:
                raise NriPluginFailed(
                    f"the NRI plugin {plugin} returned an update of the container that is being"
                    " created; expected an adjustment"
                )
            try:
                self.claims.setdefault(container_id, ClaimTable()).add_claims(
                    _list_resource_claims(update.linux.resources), plugin
                )
            except NriConflict:
                if update.ignore_failure:
                    continue
                raise
            merged = self.updates.setdefault(
                container_id, nri.ContainerUpdate(container_id=container_id, ignore_failure=True)
            )
            merged.ignore_failure &= update.ignore_failure
            overlay_resources(merged.linux.resources, update.linux.resources)


class AdjustmentMerger:
    """The merged adjustments of one container. In `adjustment`, removals apply before the rest."""

    def __init__(self) -> None:
        self.claims = ClaimTable()
        self.adjustment = nri.ContainerAdjustment()

    def add_adjustment(self, source: nri.ContainerAdjustment, plugin: str) -> None:
        """Merge the adjustment `source` of `plugin`. Raise `NriConflict`."""
        target = self.adjustment
        for mount in source.mounts:
            mount.destination = _normalize_path_key(mount.destination, plugin)
        for device in source.linux.devices:
            device.path = _normalize_path_key(device.path, plugin)
        for field, entries, merged_entries, key_name in (
            (nri.FIELD_ENV, source.env, target.env, "key"),
            (nri.FIELD_MOUNTS, source.mounts, target.mounts, "destination"),
            (nri.FIELD_DEVICES, source.linux.devices, target.linux.devices, "path"),
        ):
            keys = [getattr(entry, key_name) for entry in entries]
            _delete_entries(merged_entries, key_name, self._claim_keys(field, keys, plugin))
        for field, mapping, merged_mapping in (
            (nri.FIELD_ANNOTATIONS, source.annotations, target.annotations),
            (nri.FIELD_SYSCTL, source.linux.sysctl, target.linux.sysctl),
            (nri.FIELD_LINUX_NET_DEVICES, source.linux.net_devices, target.linux.net_devices),
        ):
            for key in self._claim_keys(field, list(mapping), plugin) & set(merged_mapping):
                del merged_mapping[key]
        if source.args[:1] == [""]:
            del source.args[0]
            del target.args[:]
            self.claims.clear_claim((nri.FIELD_ARGS, None), plugin)
        if source.linux.rdt.remove:
            target.linux.ClearField("rdt")
            for field in _CLAIMED_RDT_VALUES.values():
                self.claims.clear_claim((field, None), plugin)
        if source.hooks.ByteSize():
            owners = [*self.claims.list_owners(nri.FIELD_OCI_HOOKS), plugin]
            self.claims.owners[nri.FIELD_OCI_HOOKS, None] = ",".join(owners)
        self.claims.add_claims(_list_adjustment_claims(source), plugin)
        target.MergeFrom(source)  # No value is set twice, because each is claimed.

    def _claim_keys(self, field: int, keys: Sequence[str], plugin: str) -> set[str]:
        """Claim the `keys` that are set, and return those that are removed."""
        removed = {key[1:] for key in keys if key.startswith(REMOVAL_PREFIX)}
        for key in removed:
            self.claims.clear_claim((field, key), plugin)
        self.claims.add_claims(
            ((field, key) for key in keys if not key.startswith(REMOVAL_PREFIX)), plugin
        )
        return removed


def build_owners(claims: dict[str, ClaimTable]) -> nri.OwningPlugins:
    """Return the `claims`, by container id, as validators receive them."""
    message = nri.OwningPlugins()
    for container_id, table in claims.items():
        for (field, key), owner in table.owners.items():
            if key is None:
                message.owners[container_id].simple[field] = owner
            else:
                message.owners[container_id].compound[field].owners[key] = owner
    return message


def _normalize_path_key(key: str, plugin: str) -> str:
    path = key.removeprefix(REMOVAL_PREFIX)
    if not path or "\0" in path:
        raise NriPluginFailed(
            f"the NRI plugin {plugin} returned a mount or device at {key[:200]!r};"
            " expected a path without NUL"
        )
    return key.removesuffix(path) + normalize_container_path(path)


def _delete_entries(entries: Any, key_name: str, keys: set[str]) -> None:
    for index in reversed(range(len(entries))):
        if getattr(entries[index], key_name) in keys:
            del entries[index]


def _list_adjustment_claims(adjustment: nri.ContainerAdjustment) -> Iterator[Claim]:
    """Yield the claims of the parts that have no removal which lifts a claim."""
    linux = adjustment.linux
    if adjustment.args:
        yield nri.FIELD_ARGS, None
    yield from ((nri.FIELD_RLIMITS, rlimit.type) for rlimit in adjustment.rlimits)
    yield from ((nri.FIELD_CDI_DEVICES, device.name) for device in adjustment.cdi_devices)
    for namespace in linux.namespaces:
        yield nri.FIELD_NAMESPACE, namespace.type.removeprefix(REMOVAL_PREFIX)
    yield from _list_set_fields(linux, _CLAIMED_LINUX_VALUES)
    yield from _list_set_fields(linux.rdt, _CLAIMED_RDT_VALUES)
    yield from _list_resource_claims(linux.resources)


def _list_resource_claims(resources: nri.LinuxResources) -> Iterator[Claim]:
    for section, fields in _CLAIMED_RESOURCES.items():
        yield from _list_set_fields(getattr(resources, section), fields)
    yield from _list_set_fields(resources, _CLAIMED_RESOURCE_VALUES)
    yield from ((nri.FIELD_HUGEPAGE_LIMITS, entry.page_size) for entry in resources.hugepage_limits)
    yield from ((nri.FIELD_CGROUPS_UNIFIED, key) for key in resources.unified)


def _list_set_fields(message: Any, fields: dict[str, nri.Field]) -> Iterator[Claim]:
    for descriptor, _ in message.ListFields():
        if descriptor.name in fields:
            yield fields[descriptor.name], None
