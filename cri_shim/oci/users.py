"""The user and groups that a container runs as."""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest
from cri_shim.linux.filesystem import closing_fd, open_in_root, read_regular_file
from cri_shim.oci.namespaces import get_id_mappings
from cri_shim.oci.spec import User

MAX_DATABASE_BYTES = 10 << 20
_MAX_ID = 2**31 - 1  # runc's limit; some software wraps larger ids around to root
_MAX_GROUPS = 65536


class UserDatabases(NamedTuple):
    """The content of an image's /etc/passwd and /etc/group."""

    passwd: bytes = b""
    group: bytes = b""


class _Account(NamedTuple):
    name: bytes | None
    uid: int
    gid: int


def read_user_databases(rootfs: Path) -> UserDatabases:
    """Read /etc/passwd and /etc/group inside `rootfs`. A missing file counts as empty."""
    with closing_fd(os.open(rootfs, os.O_PATH | os.O_DIRECTORY)) as root_fd:
        return UserDatabases(
            _read_database(root_fd, "/etc/passwd"), _read_database(root_fd, "/etc/group")
        )


def resolve_container_user(
    security: cri.LinuxContainerSecurityContext, image_user: str | None, databases: UserDatabases
) -> User:
    """Return the user that `security` requests, else `image_user`, looked up in `databases`."""
    user, group = _get_requested_user(security, image_user or "")
    account = _find_account(user or "0", databases.passwd)
    gid = _find_gid(group, databases.group) if group else account.gid
    groups = [gid, *security.supplemental_groups]
    policy = security.supplemental_groups_policy
    if policy == cri.Merge:
        groups += _find_memberships(account.name, databases.group)
    elif policy != cri.Strict:
        raise InvalidRequest(f"supplemental_groups_policy {policy} is neither Merge nor Strict")
    return _build_user(account.uid, gid, groups)


def resolve_sandbox_user(config: cri.PodSandboxConfig, default_id: int) -> User:
    """Return the user that the pod's `config` requests.

    Without one, the uid and gid are `default_id`, or the highest mapped id if that is lower.
    """
    security = config.linux.security_context
    if security.HasField("run_as_user"):
        gid = security.run_as_group.value
        return _build_user(security.run_as_user.value, gid, [gid, *security.supplemental_groups])
    if security.HasField("run_as_group"):
        raise InvalidRequest("run_as_group is given without run_as_user")
    if mappings := get_id_mappings(config):
        default_id = min(default_id, mappings.uids.length - 1, mappings.gids.length - 1)
    return _build_user(default_id, default_id, [default_id, *security.supplemental_groups])


def convert_user_to_cri(user: User) -> cri.LinuxContainerUser:
    """Return the spec's `user` as ContainerStatus reports it."""
    return cri.LinuxContainerUser(
        uid=user.uid, gid=user.gid, supplemental_groups=user.additional_gids
    )


def _build_user(uid: int, gid: int, groups: list[int]) -> User:
    for id_type, value in [("user", uid), *(("group", group) for group in groups)]:
        if not 0 <= value <= _MAX_ID:
            raise InvalidRequest(f"the {id_type} id {value} is not between 0 and {_MAX_ID}")
    unique_gids = sorted(set(groups))
    if len(unique_gids) > _MAX_GROUPS:
        raise InvalidRequest(
            f"the user is in {len(unique_gids)} groups; Linux allows {_MAX_GROUPS}"
        )
    return User(uid, gid, unique_gids)


def _get_requested_user(
    security: cri.LinuxContainerSecurityContext, image_user: str
) -> tuple[str, str]:
    """Return the user and the group. Each is a name, a decimal id or empty."""
    user = security.run_as_username
    if not user and security.HasField("run_as_user"):
        user = str(security.run_as_user.value)
    if security.HasField("run_as_group"):
        if not user:
            raise InvalidRequest("run_as_group is given without run_as_user or run_as_username")
        return user, str(security.run_as_group.value)
    user, _, group = (user or image_user).partition(":")
    return user, group


def _find_account(user: str, passwd: bytes) -> _Account:
    # An id is never looked up as a name: an image could name root "1000" to pass runAsNonRoot.
    uid = _parse_id(user.encode())
    for name, entry_uid, gid_field in _parse_entries(passwd, user.encode()):
        is_match = entry_uid == uid if uid is not None else name == user.encode()
        if is_match and (gid := _parse_id(gid_field)) is not None:
            return _Account(name, entry_uid, gid)
    if uid is None:
        raise InvalidRequest(f"the user {user!r} is not in the image's /etc/passwd")
    return _Account(None, uid, 0)


def _find_gid(group: str, database: bytes) -> int:
    if (gid := _parse_id(group.encode())) is not None:
        return gid
    for name, gid, _ in _parse_entries(database, group.encode()):
        if name == group.encode():
            return gid
    raise InvalidRequest(f"the group {group!r} is not in the image's /etc/group")


def _find_memberships(user: bytes | None, database: bytes) -> list[int]:
    if not user:
        return []
    delimited_user = b",%b," % user
    entries = _parse_entries(database, user)
    return [gid for _, gid, members in entries if delimited_user in b",%b," % members]


def _parse_entries(database: bytes, search_term: bytes) -> Iterator[tuple[bytes, int, bytes]]:
    """Yield the name, id and fourth field of each valid line that contains `search_term`."""
    search_term = search_term.lstrip(b"+0")
    for line in io.BytesIO(database):  # a list of short lines would take 15 times the file's size
        if search_term in line and not line.startswith(b"#"):
            name, _, id_field, fourth_field, *_ = [*line.strip().split(b":", 4), b"", b"", b""]
            if (entry_id := _parse_id(id_field)) is not None:
                yield name, entry_id, fourth_field


def _parse_id(text: bytes) -> int | None:
    digits = text[1:] if text.startswith((b"+", b"-")) else text
    return int(text) if digits.isdigit() and len(digits) < 100 else None


def _read_database(root_fd: int, path: str) -> bytes:
    try:
        with closing_fd(open_in_root(root_fd, path)) as path_fd:
            return read_regular_file(path_fd, MAX_DATABASE_BYTES)
    except FileNotFoundError, NotADirectoryError:
        return b""
    except OSError as error:
        raise InvalidRequest(f"cannot read the image's {path}: {error.strerror}") from error
