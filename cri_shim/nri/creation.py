"""The state of one CreateContainer event. It performs no I/O."""

import dataclasses

from cri_shim.api import nri_pb2 as nri
from cri_shim.errors import InvalidRequest
from cri_shim.nri import resources, spec_edits, views
from cri_shim.nri.errors import NriPluginFailed
from cri_shim.nri.merge import AdjustmentMerger, UpdateMerger, build_owners
from cri_shim.oci.spec import Spec, decode_spec
from cri_shim.pods.bundle import BundleSpec
from cri_shim.pods.container import Container


class ContainerCreation:
    """Collects the responses of plugins about `container`, which has `spec` and is in `pod`."""

    def __init__(self, pod: nri.PodSandbox, container: Container, spec: BundleSpec) -> None:
        self._container = container
        self._spec = spec
        self.static_view = views.build_static_view(container, spec.draft.spec)
        self.original_request = nri.EventRequest(pod=pod, container=self.static_view)
        views.add_limits(self.original_request.container, spec.result.resources)
        self._request = self.original_request
        self._pending_spec: Spec | None = None  # adjusted, and not yet converted to `_request`
        self.adjustments = AdjustmentMerger()
        self.updates = UpdateMerger(container.id)
        self.adjusting_plugins: list[str] = []

    def add_response(self, response: nri.CreateContainerResponse, plugin: str) -> None:
        """Merge the `response` of `plugin`. Raise `NriConflict` or `NriPluginFailed`."""
        self.updates.add_updates(response.update, plugin)
        if not response.adjust.ByteSize():
            return
        self.adjusting_plugins.append(plugin)
        self.adjustments.add_adjustment(response.adjust, plugin)
        spec = decode_spec(self._spec.result.spec)
        device_sources = dict(self._spec.draft.device_sources)
        draft = dataclasses.replace(self._spec.draft, spec=spec, device_sources=device_sources)
        try:
            spec_edits.apply_adjustment(draft, self.adjustments.adjustment)
        except InvalidRequest as error:
            raise NriPluginFailed(
                f"the NRI plugin {plugin} returned an invalid adjustment: {error}"
            ) from error
        self._pending_spec = spec

    def get_request(self) -> nri.EventRequest:
        """Return the next plugin's request: the container as the earlier ones have adjusted it."""
        if self._pending_spec:
            view = self._build_adjusted_view(self._pending_spec)
            self._request = nri.EventRequest(pod=self._request.pod, container=view)
            self._pending_spec = None
        return self._request

    def build_validation_request(self) -> nri.ValidateContainerAdjustmentRequest:
        """Return the request for validators, without its `plugins`."""
        claims = self.updates.claims | {self._container.id: self.adjustments.claims}
        return nri.ValidateContainerAdjustmentRequest(
            pod=self.original_request.pod,
            container=self.original_request.container,
            adjust=self.adjustments.adjustment,
            update=self.updates.updates.values(),
            owners=build_owners(claims),
        )

    def _build_adjusted_view(self, spec: Spec) -> nri.Container:
        adjustment = self.adjustments.adjustment
        view = views.build_static_view(self._container, spec)
        for key in view.annotations.keys() - spec.annotations.keys():
            if f"-{key}" in adjustment.annotations:
                del view.annotations[key]
        view.annotations.update(
            {key: value for key, value in adjustment.annotations.items() if key in view.annotations}
        )
        view.cdi_devices.extend(adjustment.cdi_devices)
        views.add_limits(view, self._spec.result.resources)
        limits = nri.LinuxResources()
        limits.CopyFrom(adjustment.linux.resources)
        limits.ClearField("devices")  # The spec has them already.
        resources.overlay_resources(view.linux.resources, limits)
        return view
