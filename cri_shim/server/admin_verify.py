"""The Admin service's RPC for `cri-shim verify`."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, closing
from functools import partial

from cri_shim.admission.controller import AdmissionController
from cri_shim.api import admin_pb2 as admin
from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.fields import RequestTarget
from cri_shim.errors import ImageNotFound
from cri_shim.images.image_store import ImageRecord
from cri_shim.images.manager import ImageManager
from cri_shim.images.puller import PullRequest
from cri_shim.pods.state import RuntimeState
from cri_shim.registry.hostnames import normalize_registry
from cri_shim.registry.reference import Reference
from cri_shim.registry.types import Credentials
from cri_shim.server.producer import stream_from_task
lazy from cri_shim.images.verifier import LayerUser, LayerVerifier


class VerifyService:
    """Checks and repairs the layers of `images`, and of the containers in `state`."""

    def __init__(
        self, state: RuntimeState, images: ImageManager, admission: AdmissionController
    ) -> None:
        self._state = state
        self._images = images
        self._admission = admission
        self._repair_lock = asyncio.Lock()

    def VerifyLayers(
        self, request: admin.VerifyLayersRequest
    ) -> AsyncIterator[admin.VerifyLayersResponse]:
        """Yield progress, then each layer of `request.images` that is not intact, then totals."""
        return stream_from_task(self._verify_layers(request))

    async def _verify_layers(
        self, request: admin.VerifyLayersRequest
    ) -> AsyncGenerator[admin.VerifyLayersResponse]:
        async with AsyncExitStack() as stack:
            if request.repair:
                await stack.enter_async_context(self._repair_lock)
            users = self._list_users(request.images)
            verifier = stack.enter_context(closing(LayerVerifier(self._images, users)))
            async for completed, total in verifier.check_layers():
                progress = admin.Progress(step="checking", completed=completed, total=total)
                yield admin.VerifyLayersResponse(progress=progress)
            if request.repair:
                async for name in verifier.repair_layers(
                    partial(self._admit_pull, request), include_unchecked=request.repair_unchecked
                ):
                    yield admin.VerifyLayersResponse(progress={"step": f"pulling {name}"})
        for layer in self._describe_layers(verifier):
            yield admin.VerifyLayersResponse(layer=layer)
        yield admin.VerifyLayersResponse(layer_count=len(verifier.reports))

    def _list_users(self, names: Sequence[str]) -> list[LayerUser]:
        """Return the images `names`, or else all images and the images that containers lease."""
        if names:
            return [user for name in names for user in self._describe_image(self._get_image(name))]
        users = [user for image in self._images.image_store for user in self._describe_image(image)]
        for container in self._state.containers.published.values():
            for lease in container.record.leases:
                if not self._images.image_store.get_image(lease.image_id):
                    digests = self._filter_pulled([lease.image_ref], lease.lower_layers)
                    handler = container.pod.record.handler
                    users.append(LayerUser(lease.name, lease.lower_layers, digests, handler))
        return users

    def _get_image(self, name: str) -> ImageRecord:
        store = self._images.image_store
        platform = next(iter(store.list_platforms(name)), "")
        if image := store.find_by_name(name, platform) or store.find_by_id(name):
            return image
        raise ImageNotFound(f"image {name!r} not found; expected a name, or a unique ID prefix")

    def _describe_image(self, image: ImageRecord) -> Iterator[LayerUser]:
        for references in image.references.values():
            digests = references.repo_digests
            if references.is_imported:
                digests = self._filter_pulled(digests, image.layer_keys)
            name = next(iter(references.repo_tags + references.repo_digests), image.id)
            yield LayerUser(name, image.layer_keys, digests, references.handler)

    def _filter_pulled(self, names: Sequence[str], layer_keys: Sequence[str]) -> list[str]:
        """An imported image's name does not show that any registry has it."""
        layers = filter(None, map(self._images.layer_store.get_layer, layer_keys))
        registries = {origin.partition("@")[0] for layer in layers for origin in layer.origins}
        return [name for name in names if "@" in name and name.partition("/")[0] in registries]

    async def _admit_pull(
        self, request: admin.VerifyLayersRequest, reference: Reference, handler: str
    ) -> PullRequest:
        image = cri.ImageSpec(image=str(reference), runtime_handler=handler)
        await self._admission.admit_request(
            "PullImage", cri.PullImageRequest(image=image), RequestTarget()
        )
        credentials = Credentials()
        name = f"{normalize_registry(reference.registry)}/{reference.repository}/"
        for login in sorted(request.logins, key=lambda login: len(login.scope)):
            if name.startswith(f"{login.scope}/"):  # The longest scope wins.
                credentials = Credentials(
                    login.username, login.password, login.identity_token, login.registry_token
                )
        return PullRequest(reference, handler, credentials=credentials)

    def _describe_layers(self, verifier: LayerVerifier) -> Iterator[admin.VerifiedLayer]:
        container_ids: dict[str, set[str]] = defaultdict(set)
        for container in self._state.containers.published.values():
            if container.state != cri.CONTAINER_EXITED:
                for key in (key for lease in container.record.leases for key in lease.lower_layers):
                    container_ids[key].add(container.id)
        for key, report in verifier.reports.items():
            if report.status != "intact":
                yield admin.VerifiedLayer(
                    key=key,
                    path=report.path,
                    status=report.status,
                    unchecked_reason=report.unchecked_reason,
                    repair_error=report.repair_error,
                    error_count=report.error_count,
                    errors=[{"path": path, "error": error} for path, error in report.errors],
                    images=sorted({user.name for user in verifier.users_by_key[key]}),
                    containers=sorted(container_ids[key]),
                )
