"""The seccomp filter of a container or pause process."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from cri_shim.errors import InvalidProfile, ProfileNotFound, Unsupported
from cri_shim.oci import security_profiles
from cri_shim.oci.context import RuntimeFeatures
from cri_shim.oci.seccomp import default
from cri_shim.oci.security_profiles import SecurityContext, SecurityProfile
from cri_shim.oci.spec import Seccomp
lazy from cri_shim.oci.seccomp import intersection, localhost, pulled

type PulledProfileReader = Callable[[str], bytes]
"""Returns the content of the pulled profile with a reference, or raises `ProfileNotFound`."""


def reject_pulled_profile(reference: str) -> bytes:
    """Raise `ProfileNotFound` for `reference`. It is the reader for a caller with no store."""
    raise ProfileNotFound(f"seccomp profile {reference!r} not found: there is no profile store")


def build_filter(
    security: SecurityContext,
    capabilities: Iterable[str],
    features: RuntimeFeatures,
    read_pulled_profile: PulledProfileReader,
) -> Seccomp | None:
    """Return the `linux.seccomp` that `security` requests, or None for an unconfined process.

    Rules may depend on the process's `capabilities`. Raise `InvalidProfile` for an invalid profile,
    `Unsupported` if `features` has no seccomp, and the errors of `read_pulled_profile`.
    """
    profile = security_profiles.get_seccomp_profile(security)
    if profile is None or profile.profile_type == SecurityProfile.Unconfined:
        return None
    # The CRI requires an error for an absent profile, even where it would not be applied.
    content = read_pulled_profile(profile.oci_ref) if profile.oci_ref else None
    if security.privileged:
        return None
    is_default = profile.profile_type == SecurityProfile.RuntimeDefault
    if features.has_builtin_confinement and is_default:
        return None
    if not features.has_seccomp:
        raise Unsupported(f"{features.version} cannot apply a seccomp profile")
    capability_set = frozenset(capabilities)
    if content is None:
        return _load_node_profile(None if is_default else profile.localhost_ref, capability_set)
    base = profile.base_profile
    base_path = base.localhost_ref if base.type == base.Localhost else None
    return intersection.intersect_profiles(
        _load_node_profile(base_path, capability_set),
        localhost.resolve_profile(pulled.decode_profile(content), capability_set),
    )


def _load_node_profile(path: str | None, capabilities: frozenset[str]) -> Seccomp:
    """Return the Localhost profile at `path`, or the default profile if `path` is None."""
    if path is None:
        return default.build_profile(capabilities, os.uname().machine)
    if not path.startswith("/"):
        raise InvalidProfile(f"the seccomp profile {path!r} must be an absolute path")
    return localhost.load_profile(Path(path), capabilities)
