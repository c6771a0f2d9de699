"""Writing lifecycle transitions that no RPC causes to the audit log."""

from typing import override

from cri_shim.admission.controller import get_container_target
from cri_shim.audit.log import AuditLog
from cri_shim.pods.container import Container
from cri_shim.pods.hooks import LifecycleHooks


class AuditHooks(LifecycleHooks):
    """Records container exits in `audit_log`."""

    def __init__(self, audit_log: AuditLog) -> None:
        self._audit_log = audit_log

    @override
    async def on_container_exited(self, container: Container) -> None:
        if exit_status := container.record.exit_status:
            target = get_container_target(container)
            self._audit_log.record_container_exit(target, container.config, exit_status.code)
