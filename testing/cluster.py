"""A real Kubernetes cluster in the current node.

There is no kube-proxy and no DNS, so pods reach each other by address.
"""

import itertools
import json
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Self

from testing import node
from testing.kubelet import Kubelet
from testing.runtimes import CriRuntime
from testing.worker_node import WorkerNode

CONTROL_PLANE_ADDRESS = "10.99.0.1"
NODE_BRIDGE = "nodes0"
CLUSTER_TIMEOUT = 4 * node.DEFAULT_TIMEOUT


class Cluster:
    """etcd, the API server, controllers, the scheduler, and a kubelet on `runtime`, named "node".

    As a context manager it is entered once pods can be scheduled.
    """

    def __init__(
        self,
        runtime: CriRuntime,
        *,
        feature_gates: Mapping[str, bool] | None = None,
        kubelet_config: Mapping[str, Any] | None = None,
    ) -> None:
        self.runtime = runtime
        self.directory = node.create_temporary_directory("cluster")
        self.kubeconfig = self.directory / "kubeconfig"
        self.certificate = self.directory / "cert"
        self.key = self.directory / "key"
        gates = {"ImageVolume": True, **(feature_gates or {})}
        self.kubelet_config = {"featureGates": gates, **(kubelet_config or {})}
        self.kubelet = Kubelet(
            "node", CONTROL_PLANE_ADDRESS, runtime.socket, self.directory, self.kubelet_config
        )
        self.environment = {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(self.directory)}
        self.workers: list[WorkerNode] = []
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as self._stack:
            self._create_network()
            self._create_credentials()
            self._start_api_server()
            self._start_controllers()
            self._stack.enter_context(self.kubelet)
            self._wait_for_node("node")
            defaults = ("serviceaccount/default", "configmap/kube-root-ca.crt")
            self.wait_until(
                lambda: self.is_kubectl_successful("get", *defaults), "the default namespace"
            )
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def build_kubectl_command(self, *arguments: str) -> list[str]:
        """Return the kubectl command line for `arguments`, for callers that need pipes or a tty."""
        path_flags = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.directory}"]
        return [node.require_executable("kubectl"), *path_flags, *arguments]

    def run_kubectl(self, *arguments: str, stdin: str | None = None) -> str:
        """Run kubectl with `arguments` and `stdin`, and return its stdout."""
        return node.run_command(*self.build_kubectl_command(*arguments), stdin=stdin)

    def is_kubectl_successful(self, *arguments: str) -> bool:
        """Return whether kubectl exits with 0 for `arguments`."""
        return (
            subprocess.run(self.build_kubectl_command(*arguments), capture_output=True).returncode
            == 0
        )

    def apply_objects(self, *objects: Mapping[str, Any]) -> None:
        """Create or update the Kubernetes `objects`."""
        manifest = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.run_kubectl("apply", "--validate=false", "-f", "-", stdin=json.dumps(manifest))

    def get_object(self, *resource: str) -> Any:
        """Return the decoded output of `kubectl get` for the arguments `resource`."""
        return json.loads(self.run_kubectl("get", *resource, "-o", "json"))

    def query_kubelet(self, path: str, name: str = "node") -> str:
        """Return the body of `path`, such as /stats/summary, from the kubelet of node `name`."""
        return self.run_kubectl("get", "--raw", f"/api/v1/nodes/{name}/proxy{path}")

    def wait_until[T](self, condition: Callable[[], T | None], description: str) -> T:
        """Poll `condition`. A timeout names `description`, and includes the components' logs."""
        try:
            return node.wait_until(condition, description, CLUSTER_TIMEOUT)
        except TimeoutError as error:
            for log in self.directory.glob("*.log"):
                error.add_note(f"{log.name}:\n{log.read_text(errors='replace')[-1500:]}")
            raise

    def add_node(self) -> WorkerNode:
        """Start and return another node, in its own namespaces. It has no routes to pods."""
        node_number = len(self.workers) + 2
        worker = WorkerNode(node_number, self.runtime, self.directory, self.kubelet_config)
        self.workers.append(self._stack.enter_context(worker))
        worker.join_bridge(NODE_BRIDGE)
        self._wait_for_node(worker.name)
        return worker

    def get_pod_cidr(self, name: str = "node") -> str:
        """Return the CIDR from which node `name` allocates pod addresses."""
        if self._uses_pod_cidr:
            return str(self.get_object("node", name)["spec"]["podCIDR"])
        subnets = {worker.name: worker.cni_subnet for worker in self.workers}
        return subnets.get(name, self.runtime.cni_subnet)

    def add_pod_routes(self) -> None:
        """Give every node a route to the pods of every other."""
        addresses = {"node": CONTROL_PLANE_ADDRESS} | {
            worker.name: worker.address for worker in self.workers
        }
        runners: dict[str, Callable[..., str]] = {"node": node.run_command}
        runners |= {worker.name: worker.run_command for worker in self.workers}
        for source, destination in itertools.permutations(addresses, 2):
            runners[source](
                "ip",
                "route",
                "replace",
                self.get_pod_cidr(destination),
                "via",
                addresses[destination],
            )

    @property
    def _uses_pod_cidr(self) -> bool:
        """Only the built-in bridge uses the pod CIDR that the cluster assigns to its node."""
        return self.runtime.name == "cri-shim" and self.runtime.network == "bridge"

    def _create_network(self) -> None:
        node.run_command("ip", "link", "add", NODE_BRIDGE, "up", "type", "bridge")
        self._stack.callback(node.run_command, "ip", "link", "delete", NODE_BRIDGE)
        node.run_command("ip", "address", "add", f"{CONTROL_PLANE_ADDRESS}/24", "dev", NODE_BRIDGE)

    def _create_credentials(self) -> None:
        """One self-signed certificate serves as the CA, and for every server and client."""
        node.run_command(
            *("openssl", "req", "-x509", "-nodes", "-days", "7"),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *(
                "-subj",
                "/O=system:masters/CN=admin",
                "-addext",
                f"subjectAltName=IP:{CONTROL_PLANE_ADDRESS}",
            ),
            *("-keyout", self.key, "-out", self.certificate),
        )
        server = {
            "server": f"https://{CONTROL_PLANE_ADDRESS}:6443",
            "certificate-authority": "cert",
        }
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [
                {"name": "test", "user": {"client-certificate": "cert", "client-key": "key"}}
            ],
        }
        self.kubeconfig.write_text(json.dumps(kubeconfig))

    def _start_api_server(self) -> None:
        etcd = f"http://127.0.0.1:{node.find_free_port()}"
        self._start_component(
            "etcd",
            f"--data-dir=/run/{self.directory.name}",  # in memory, so that fsync is fast
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{node.find_free_port()}",
        )
        self._start_component(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--advertise-address={CONTROL_PLANE_ADDRESS}",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--tls-cert-file=cert",
            "--tls-private-key-file=key",
            "--client-ca-file=cert",
            "--kubelet-client-certificate=cert",
            "--kubelet-client-key=key",
            "--kubelet-preferred-address-types=InternalIP",
            f"--service-account-issuer=https://{CONTROL_PLANE_ADDRESS}:6443",
            "--service-account-key-file=cert",
            "--service-account-signing-key-file=key",
            "--allow-privileged",
            "--feature-gates=ImageVolume=true",
        )
        self.wait_until(
            lambda: node.is_port_listening(6443, CONTROL_PLANE_ADDRESS), "the API server's port"
        )
        self.wait_until(
            lambda: self.is_kubectl_successful("get", "--raw", "/readyz"), "the API server"
        )

    def _start_controllers(self) -> None:
        common = ("--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0")
        self._start_component("kube-scheduler", *common)
        self._start_component(
            "kube-controller-manager",
            *common,
            "--root-ca-file=cert",
            "--service-account-private-key-file=key",
            f"--flex-volume-plugin-dir={self.directory}/plugins",
            "--allocate-node-cidrs",
            "--cluster-cidr=10.244.0.0/16",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        )

    def _start_component(self, name: str, *flags: str) -> None:
        command = [node.require_executable(name), *flags]
        with (self.directory / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

    def _wait_for_node(self, name: str) -> None:
        def is_schedulable() -> bool:
            status = '{.spec.taints}{.status.conditions[?(@.type=="Ready")].status}'
            query = ("get", "node", name, "--ignore-not-found", "-o", f"jsonpath={status}")
            return self.run_kubectl(*query) == "True"

        self.wait_until(is_schedulable, f"node {name} to be ready")
        if self._uses_pod_cidr:
            # Until kubelet has sent the pod CIDR, pods get addresses from the default one.
            log = self.directory / f"kubelet-{name}.log"
            self.wait_until(lambda: b"Updating Pod CIDR" in log.read_bytes(), f"{name}'s pod CIDR")
