"""AppArmor profiles, on a node that has AppArmor."""

import threading
from functools import cache
from pathlib import Path

import structlog

from cri_shim.errors import InvalidProfile, Unavailable, Unsupported
from cri_shim.linux import process
from cri_shim.linux.process import find_executable
from cri_shim.oci import security_profiles
from cri_shim.oci.context import RuntimeFeatures
from cri_shim.oci.security_profiles import SecurityContext, SecurityProfile

DEFAULT_PROFILE_NAME = "cri-shim-default"

_PARSER = "apparmor_parser"
_ENABLED_FILE = Path("/sys/module/apparmor/parameters/enabled")
_LOADED_PROFILES_FILE = Path("/sys/kernel/security/apparmor/profiles")
_ABI_FILE = Path("/etc/apparmor.d/abi/3.0")

# Everything is allowed except mounting, access to processes outside the profile, and writes to
# /proc and /sys. A deny rule has priority, so each exception is written as patterns for the names
# that differ from it at their first character, their second, and so on.
_RULES = """
  capability,
  file,
  network,
  umount,
  deny mount,

  signal (send, receive) peer={name},
  signal (receive) peer=unconfined,
  signal (receive) peer=runc,
  signal (receive) peer=crun,
  signal (receive) peer="{daemon}",
  ptrace (read, readby, trace, tracedby) peer={name},

  # In /proc, only process directories and the shared memory settings may be written.
  deny /proc/* w,
  deny /proc/[^0-9s/]*/** w,
  deny /proc/s[^y/]*/** w,
  deny /proc/sys?*/** w,
  deny /proc/sys/[^k]** w,
  deny /proc/sys/kernel/{{[^s],s[^h],sh[^m]}}** w,
  deny /proc/{{kcore,sysrq-trigger}} rwklx,

  # In /sys, only cgroups.
  deny /sys/{{[^f/],f[^s/]}}*/** wklx,
  deny /sys/fs/{{[^c/],c[^g/],cg[^r/]}}*/** wklx,
  deny /sys/{{firmware,kernel/security,devices/virtual/powercap}}/** rwklx,
"""

_load_lock = threading.Lock()
_is_default_current = threading.Event()  # a loaded one may be from an earlier release

log = structlog.get_logger()


@cache
def is_enabled() -> bool:
    """Return whether AppArmor is enabled and manageable, which it may not be on a nested node."""
    try:
        _LOADED_PROFILES_FILE.open().close()
        return _ENABLED_FILE.read_text().startswith("Y")
    except OSError:
        return False


def select_profile(security: SecurityContext, features: RuntimeFeatures) -> str:
    """Return the name of the profile that `security` requests, or "" for none.

    Raise `Unsupported` if the node or `features` cannot apply it. The default profile may not be
    loaded yet: see `ensure_profile_loaded`.
    """
    profile = security_profiles.get_apparmor_profile(security)
    profile_type = SecurityProfile.RuntimeDefault if profile is None else profile.profile_type
    if profile_type == SecurityProfile.Unconfined:
        return ""
    if profile_type == SecurityProfile.RuntimeDefault and (
        security.privileged or features.has_builtin_confinement
    ):
        return ""
    unavailable_reason = _get_unavailable_reason(
        features, needs_parser=profile_type == SecurityProfile.RuntimeDefault
    )
    if profile is None:
        return "" if unavailable_reason else DEFAULT_PROFILE_NAME
    if unavailable_reason:
        raise Unsupported(f"an AppArmor profile is requested, but {unavailable_reason}")
    if profile_type == SecurityProfile.RuntimeDefault:
        return DEFAULT_PROFILE_NAME
    if not _is_loaded(profile.localhost_ref):
        raise InvalidProfile(f"the AppArmor profile {profile.localhost_ref!r} is not loaded")
    return profile.localhost_ref


def ensure_profile_loaded(name: str) -> None:
    """If `name` is the default profile, load it once, and again after a policy reload drops it."""
    if name == DEFAULT_PROFILE_NAME:
        with _load_lock:
            if not (_is_default_current.is_set() and _is_loaded(name)):
                _load_default_profile()
                _is_default_current.set()


def render_default_profile(daemon: str, *, pin_abi: bool) -> str:
    """Return the default profile's source. `daemon` is the label that may signal containers."""
    # Without a pinned ABI, newer parsers stop counting unix sockets as `network`.
    header = "abi <abi/3.0>,\n" if pin_abi else ""
    rules = _RULES.format(name=DEFAULT_PROFILE_NAME, daemon=daemon)
    flags = "attach_disconnected,mediate_deleted"
    return f"{header}profile {DEFAULT_PROFILE_NAME} flags=({flags}) {{{rules}}}\n"


def _get_unavailable_reason(features: RuntimeFeatures, *, needs_parser: bool) -> str:
    if not is_enabled():
        return "this node has no AppArmor"
    if not features.has_apparmor:
        return f"{features.version} cannot apply one"
    return "apparmor_parser is not installed" if needs_parser and not _has_parser() else ""


@cache
def _has_parser() -> bool:
    """Many kernels have AppArmor built in on systems that do not use it."""
    is_installed = find_executable(_PARSER) is not None
    if not is_installed:
        log.warning("containers get no default AppArmor profile: install apparmor and restart")
    return is_installed


def _load_default_profile() -> None:
    daemon = _strip_mode(Path("/proc/self/attr/current").read_text().strip("\0\n"))
    text = render_default_profile(daemon, pin_abi=_ABI_FILE.exists())
    try:
        result = process.run_process_sync(
            [_PARSER, "--replace", "--skip-cache"], stdin=text.encode(), timeout=60
        )
    except OSError as error:
        raise Unavailable(f"cannot run {_PARSER}: {error}") from error
    if result.exit_code:
        raise Unsupported(
            f"cannot load the AppArmor profile {DEFAULT_PROFILE_NAME}: {result.error_message}"
        )


def _is_loaded(name: str) -> bool:
    return name in map(_strip_mode, _LOADED_PROFILES_FILE.read_text(errors="replace").splitlines())


def _strip_mode(label: str) -> str:
    return label.rsplit(" (", 1)[0]
