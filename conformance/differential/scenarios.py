"""The pod configurations in which the probe runs."""

from dataclasses import dataclass, field
from typing import Literal

from cri_shim.api import cri_pb2 as api
from testing.client import Fields


@dataclass(frozen=True)
class Scenario:
    """Changes to the default pod, container and image, and how the probe is started."""

    pod: Fields = field(default_factory=dict)
    container: Fields = field(default_factory=dict)
    image: Fields = field(default_factory=dict)
    """Fields of the image's configuration."""
    exec_mode: Literal["sync", "stream", "stdin", "terminal"] | None = None
    """Without one, the probe is the container's main process."""

    @property
    def is_privileged(self) -> bool:
        return self.pod == _PRIVILEGED

    @property
    def has_user_namespace(self) -> bool:
        return self.pod == USER_NAMESPACE


def _build_security(**fields: object) -> Fields:
    return {"linux": {"security_context": fields}}


_ID_RANGE = [{"host_id": 200_000, "container_id": 0, "length": 65_536}]
USER_NAMESPACE = _build_security(
    namespace_options={"userns_options": {"mode": api.POD, "uids": _ID_RANGE, "gids": _ID_RANGE}}
)
_NON_ROOT = _build_security(run_as_user={"value": 1234}, run_as_group={"value": 5678})
_PRIVILEGED = _build_security(privileged=True)
_TERMINAL = {"tty": True, "stdin": True}

SCENARIOS = {
    "default": Scenario(),
    "stdin": Scenario(container={"stdin": True}),
    "terminal": Scenario(container=_TERMINAL),
    "non-root": Scenario(container=_NON_ROOT | {"stdin": True}),
    "non-root-terminal": Scenario(container=_NON_ROOT | _TERMINAL),
    "user-namespace": Scenario(USER_NAMESPACE, {"stdin": True}),
    "user-namespace-terminal": Scenario(USER_NAMESPACE, _TERMINAL),
    "privileged": Scenario(_PRIVILEGED, _PRIVILEGED),
    "read-only-root": Scenario(container=_build_security(readonly_rootfs=True)),
    "image-settings": Scenario(
        image={"User": "www-data", "WorkingDir": "/work", "Volumes": {"/volume": {}}}
    ),
    "exec-sync": Scenario(exec_mode="sync"),
    "exec": Scenario(exec_mode="stream"),
    "exec-stdin": Scenario(exec_mode="stdin"),
    "exec-terminal": Scenario(exec_mode="terminal"),
    "exec-in-terminal-container": Scenario(container=_TERMINAL, exec_mode="sync"),
    "exec-non-root": Scenario(container=_NON_ROOT, exec_mode="stdin"),
    "exec-user-namespace": Scenario(USER_NAMESPACE, exec_mode="stdin"),
}
