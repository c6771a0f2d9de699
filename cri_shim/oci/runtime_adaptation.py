"""Spec adjustments for a runtime that lacks some of Linux's behaviour, such as gVisor."""

from cri_shim.errors import Unsupported
from cri_shim.oci.context import RuntimeFeatures
from cri_shim.oci.spec import Spec


def adapt_spec(spec: Spec, features: RuntimeFeatures) -> None:
    """Give `spec` its Linux semantics under a runtime with `features`.

    Raise `Unsupported` for a setting that the runtime would ignore.
    """
    linux = spec.linux
    if linux.devices and not features.has_devices:
        raise Unsupported(
            f"{features.version} cannot pass a device into its sandbox: {linux.devices[0].path}"
        )
    if not features.has_masked_paths:
        for path in (*(linux.masked_paths or ()), *(linux.readonly_paths or ())):
            # kubelet's paths are all in /proc and /sys, which such a runtime emulates.
            if not path.startswith(("/proc/", "/sys/")):
                raise Unsupported(f"{features.version} cannot mask {path} or make it read-only")
    if spec.process.user.uid and not features.clears_capabilities:
        capability_sets = spec.process.capabilities
        capability_sets.effective = list(capability_sets.ambient)
        capability_sets.permitted = list(capability_sets.ambient)
