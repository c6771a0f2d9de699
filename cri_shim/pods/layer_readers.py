"""Stops the containers that use a layer which turned out not to be what its image claims."""

import asyncio

from cri_shim.api import cri_pb2 as cri
from cri_shim.pods.container_lifecycle import ContainerLifecycle
from cri_shim.pods.state import RuntimeState
from cri_shim.util import tasks

_CREATION_TIMEOUT_SECONDS = 120


async def stop_layer_readers(state: RuntimeState, lifecycle: ContainerLifecycle, key: str) -> None:
    """Kill the containers in `state` that mount the layer `key`. Remove those not started yet."""
    for _ in range(2):  # A creation that is in progress ends in between.
        readers = [
            container
            for container in state.containers.entries.values()
            if any(key in lease.lower_layers for lease in container.record.leases)
        ]
        await tasks.gather_all(
            lifecycle.remove_container(container)
            if container.state == cri.CONTAINER_CREATED
            else lifecycle.kill_container(container)
            for container in readers
        )
        if creations := [x.pending_creation.task for x in readers if x.pending_creation]:
            await asyncio.wait(creations, timeout=_CREATION_TIMEOUT_SECONDS)
