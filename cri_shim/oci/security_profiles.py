"""Selecting the seccomp or AppArmor profile that a security context requests."""

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidProfile

SecurityContext = cri.LinuxContainerSecurityContext | cri.LinuxSandboxSecurityContext
SecurityProfile = cri.SecurityProfile

_LOCALHOST_PREFIX = "localhost/"


def get_seccomp_profile(security: SecurityContext) -> SecurityProfile | None:
    """Return the validated seccomp profile in `security`, or None if it has none."""
    typed = security.seccomp if security.HasField("seccomp") else None
    return _select_profile("seccomp", typed, security.seccomp_profile_path)


def get_apparmor_profile(security: SecurityContext) -> SecurityProfile | None:
    """Return the validated AppArmor profile in `security`, or None if it has none."""
    typed = security.apparmor if security.HasField("apparmor") else None
    if security.apparmor.profile_type == SecurityProfile.OCI:
        raise InvalidProfile("the AppArmor profile type is OCI, which only seccomp supports")
    if isinstance(security, cri.LinuxSandboxSecurityContext):
        return _select_profile("AppArmor", typed, "")
    return _select_profile("AppArmor", typed, security.apparmor_profile)


def has_custom_profile(security: SecurityContext) -> bool:
    """Return whether `security` names a Localhost or OCI profile, whose loading may block."""
    requested = get_seccomp_profile(security), get_apparmor_profile(security)
    return any(profile and (profile.localhost_ref or profile.oci_ref) for profile in requested)


def _select_profile(
    mechanism: str, typed: SecurityProfile | None, legacy_value: str
) -> SecurityProfile | None:
    """The `typed` field has priority over the deprecated string `legacy_value`."""
    profile = typed if typed is not None else _parse_legacy_profile(mechanism, legacy_value)
    if profile is None:
        return None
    if profile.profile_type not in SecurityProfile.ProfileType.values():
        raise InvalidProfile(f"the {mechanism} profile type {profile.profile_type} is unknown")
    if (profile.profile_type == SecurityProfile.Localhost) != bool(profile.localhost_ref):
        raise InvalidProfile(
            f"the {mechanism} profile must have a localhost_ref if and only if it is Localhost;"
            f" localhost_ref is {profile.localhost_ref!r}"
        )
    is_pulled = profile.profile_type == SecurityProfile.OCI
    if is_pulled != bool(profile.oci_ref):
        raise InvalidProfile(
            f"the {mechanism} profile must have an oci_ref if and only if it is OCI;"
            f" oci_ref is {profile.oci_ref!r}"
        )
    if is_pulled:
        base = _normalize_base_profile(profile.base_profile)
        return SecurityProfile(
            profile_type=profile.profile_type, oci_ref=profile.oci_ref, base_profile=base
        )
    if profile.HasField("base_profile"):
        raise InvalidProfile(f"the {mechanism} profile has a base_profile, but its type is not OCI")
    name = profile.localhost_ref.removeprefix(_LOCALHOST_PREFIX)
    return SecurityProfile(profile_type=profile.profile_type, localhost_ref=name)


def _normalize_base_profile(base: cri.SecurityProfileBase) -> cri.SecurityProfileBase:
    if base.type not in cri.SecurityProfileBase.BaseType.values():
        raise InvalidProfile(f"the base_profile type {base.type} is unknown")
    if (base.type == cri.SecurityProfileBase.Localhost) != bool(base.localhost_ref):
        raise InvalidProfile(
            "the base_profile must have a localhost_ref if and only if it is Localhost;"
            f" localhost_ref is {base.localhost_ref!r}"
        )
    name = base.localhost_ref.removeprefix(_LOCALHOST_PREFIX)
    return cri.SecurityProfileBase(type=base.type, localhost_ref=name)


def _parse_legacy_profile(mechanism: str, legacy_value: str) -> SecurityProfile | None:
    if not legacy_value:
        return None
    if legacy_value == "unconfined":
        return SecurityProfile(profile_type=SecurityProfile.Unconfined)
    if legacy_value in ("runtime/default", "docker/default"):
        return SecurityProfile(profile_type=SecurityProfile.RuntimeDefault)
    if legacy_value.startswith(_LOCALHOST_PREFIX):
        return SecurityProfile(
            profile_type=SecurityProfile.Localhost,
            localhost_ref=legacy_value.removeprefix(_LOCALHOST_PREFIX),
        )
    raise InvalidProfile(
        f"the {mechanism} profile {legacy_value!r} is invalid;"
        " expected runtime/default, unconfined or localhost/NAME"
    )
