"""Random concurrent calls, some cancelled, checked against a model of the CRI's states.

A state only increases. For each object the model stores `min_state` and `max_state`: sending a call
raises the maximum, and its success raises the minimum. A cancelled call may take effect at any
later time. Every list response must be within those bounds, and narrows them.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from cri_shim.api import cri_pb2 as api
from testing.client import Pod

Code = grpc.StatusCode
NEW, RUNNING, STOPPED, REMOVED = range(4)  # a ready pod is NEW
POD_STATES = {api.SANDBOX_READY: NEW, api.SANDBOX_NOTREADY: STOPPED}
CONTAINER_STATES = {
    api.CONTAINER_CREATED: NEW,
    api.CONTAINER_RUNNING: RUNNING,
    api.CONTAINER_EXITED: STOPPED,
}
CANCELLED_CODES = (Code.DEADLINE_EXCEEDED, Code.CANCELLED)


@dataclass
class ModelObject:
    id: str
    pod: ModelObject | None = None
    min_state: int = NEW
    max_state: int = NEW
    is_stopping: bool = False
    """Whether a stop was sent. It leaves a container that has not started as it is."""
    is_stopped: bool = False
    """Whether a pod's stop has returned. The pod is not ready as soon as one begins."""


class Model:
    def __init__(self, cri):
        self.cri = cri
        self.pods = {}
        self.containers = {}
        self._configs = [cri.build_pod_config(f"pod-{n}") for n in range(3)]
        self._configs[0]["linux"]["security_context"]["namespace_options"]["pid"] = api.POD

    def run_pod(self, index, deadline):
        config = self._configs[index % 3]
        response = self._call_rpc("RunPodSandbox", deadline, [Code.ALREADY_EXISTS], config=config)
        if response:
            self.pods.setdefault(response.pod_sandbox_id, ModelObject(response.pod_sandbox_id))

    def create_container(self, index, deadline):
        if not (pod := _select_object(self.pods, index)):
            return
        previous_state = pod.min_state
        config = self.cri.build_container_config(Pod("", {}), name=f"c{index % 4}")
        config["linux"]["security_context"]["namespace_options"] = {"pid": api.CONTAINER}
        allowed_codes = [Code.ALREADY_EXISTS, Code.FAILED_PRECONDITION, Code.NOT_FOUND]
        request = {"pod_sandbox_id": pod.id, "config": config}
        if response := self._call_rpc("CreateContainer", deadline, allowed_codes, **request):
            assert previous_state < REMOVED
            self.containers.setdefault(
                response.container_id, ModelObject(response.container_id, pod)
            )

    def start_container(self, index, deadline):
        if not (container := _select_object(self.containers, index)):
            return
        previous_state = max(container.min_state, container.pod.min_state)
        container.max_state = max(container.max_state, RUNNING)
        allowed_codes = [Code.FAILED_PRECONDITION, Code.NOT_FOUND]
        if self._call_rpc("StartContainer", deadline, allowed_codes, container_id=container.id):
            assert previous_state == NEW, "started twice, or in a stopped pod"
            container.min_state = max(container.min_state, RUNNING)

    def stop_container(self, index, deadline):
        if container := _select_object(self.containers, index):
            container.is_stopping = True
            started = container.min_state >= RUNNING
            if self._call_rpc("StopContainer", deadline, [], container_id=container.id) and started:
                container.min_state = max(container.min_state, STOPPED)

    def remove_container(self, index, deadline):
        if container := _select_object(self.containers, index):
            container.max_state = REMOVED
            if self._call_rpc("RemoveContainer", deadline, [], container_id=container.id):
                container.min_state = REMOVED

    def resize_container(self, index, deadline):
        if container := _select_object(self.containers, index):
            request = {"container_id": container.id, "linux": {"cpu_shares": 10 + index}}
            allowed_codes = [Code.FAILED_PRECONDITION, Code.NOT_FOUND]
            self._call_rpc("UpdateContainerResources", deadline, allowed_codes, **request)

    def stop_pod(self, index, deadline):
        self._stop_or_remove_pod("StopPodSandbox", STOPPED, index, deadline)

    def remove_pod(self, index, deadline):
        self._stop_or_remove_pod("RemovePodSandbox", REMOVED, index, deadline)

    def _stop_or_remove_pod(self, rpc, state, index, deadline):
        if pod := _select_object(self.pods, index):
            pod.max_state = max(pod.max_state, state)
            if self._call_rpc(rpc, deadline, [], pod_sandbox_id=pod.id):
                pod.min_state = max(pod.min_state, state)
                pod.is_stopped = True

    def _call_rpc(self, rpc, deadline, allowed_codes, **request):
        try:
            return getattr(self.cri, rpc)(deadline=deadline or 60, **request)
        except grpc.RpcError as error:
            if error.code() not in (*allowed_codes, *(CANCELLED_CODES if deadline else ())):
                raise
        return None

    def remove_all_pods(self):
        """Remove every pod. Requesting each name again first joins any creation in progress."""
        for index in range(len(self._configs)):
            self.run_pod(index, 0)
        for pod in self.cri.ListPodSandbox().items:
            self.cri.RemovePodSandbox(pod_sandbox_id=pod.id)

    def check_lists(self):
        containers = self.cri.ListContainers().containers
        pods = self.cri.ListPodSandbox().items
        assert len({pod.metadata.name for pod in pods}) == len(pods)
        assert len({(c.pod_sandbox_id, c.metadata.name) for c in containers}) == len(containers)
        stopped = {pod.id for pod in self.pods.values() if pod.is_stopped}
        for pod in pods:  # a cancelled call may have created it
            self.pods.setdefault(pod.id, ModelObject(pod.id))
        for container in containers:
            self.containers.setdefault(
                container.id, ModelObject(container.id, self.pods[container.pod_sandbox_id])
            )
            assert not (
                container.pod_sandbox_id in stopped and container.state == api.CONTAINER_RUNNING
            )
            assert self.pods[container.pod_sandbox_id].min_state < REMOVED
        _narrow_bounds(
            self.containers,
            {container.id: CONTAINER_STATES[container.state] for container in containers},
        )
        _narrow_bounds(self.pods, {pod.id: POD_STATES[pod.state] for pod in pods})


def _narrow_bounds(objects, states):
    for model_object in objects.values():
        max_state = model_object.max_state
        pod = model_object.pod
        if pod and pod.max_state == REMOVED:
            max_state = REMOVED
        elif max_state == RUNNING and (model_object.is_stopping or pod.max_state == STOPPED):
            max_state = STOPPED
        state = states.get(model_object.id, REMOVED)
        assert model_object.min_state <= state <= max_state, model_object
        model_object.min_state = state


def _select_object(objects, index):
    """Select one of the newest `objects`, which are the likeliest to still exist."""
    newest_objects = list(objects.values())[-4:]
    return newest_objects[index % len(newest_objects)] if newest_objects else None


OPERATIONS = [
    *[Model.run_pod, Model.create_container, Model.start_container] * 3,
    *[
        Model.stop_container,
        Model.remove_container,
        Model.resize_container,
        Model.stop_pod,
        Model.remove_pod,
    ],
]
calls = st.tuples(
    st.sampled_from(OPERATIONS), st.integers(0, 11), st.sampled_from([0, 0, 0.001, 0.004, 0.015])
)
scripts = st.lists(st.lists(calls, min_size=1, max_size=5), min_size=10, max_size=25)


@pytest.mark.parametrize("example_count", [8, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.timeout(1800)
def test_lists_agree_with_the_model(daemon, no_leaks, example_count):
    shim = daemon(runtime="crun")

    @seed(1)
    @settings(
        max_examples=example_count,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # races do not replay, so shrinking would mislead
        suppress_health_check=list(HealthCheck),
    )
    @given(scripts)
    def run_script(script):
        model = Model(shim.cri)
        for prepare in (model.run_pod, model.create_container):
            prepare(1, 0)
        try:
            for step in script:
                for call in [
                    pool.submit(operation, model, *arguments) for operation, *arguments in step
                ]:
                    call.result()
                model.check_lists()
        finally:
            model.remove_all_pods()

    with ThreadPoolExecutor(5) as pool:
        shim.cri.remove_pod(
            shim.cri.run_default_pod(
                linux={"security_context": {"namespace_options": {"pid": api.POD}}}
            )
        )
        with no_leaks(shim):
            run_script()
    assert "Traceback" not in shim.log
