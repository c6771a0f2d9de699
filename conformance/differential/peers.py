"""The properties of the peers' containers: measured if a peer is installed, else recorded.

To record them again: sudo conformance/node python -m conformance.differential.peers
"""

import json
import signal
import sys
from pathlib import Path

import grpc

from conformance.differential.normalize import Properties
from conformance.differential.probe import run_probe
from conformance.differential.scenarios import SCENARIOS
from testing import node
from testing.registry import Registry
from testing.runtimes import RUNTIMES

type PeerResults = dict[str, Properties]
"""By scenario name. A scenario that the peer cannot run is absent."""

PEERS = ("containerd", "crio")
OCI_RUNTIMES = ("runc", "crun")
_RECORDINGS = Path(__file__).with_name("recordings")


def get_peer_results(peer: str, oci_runtime: str, registry: Registry) -> PeerResults:
    """Return the results of `peer` on `oci_runtime`, measured with `registry` if installed."""
    recorded = _read_recording(peer, oci_runtime)
    if not _is_installed(peer):
        return recorded
    return recorded | _measure_peer(peer, oci_runtime, registry)


def _is_installed(peer: str) -> bool:
    """Docker installs a containerd 1, which cannot read the harness's configuration."""
    executable = node.find_executable(peer)
    if executable and peer == "containerd":
        return not node.run_command(executable, "--version").split()[2].lstrip("v").startswith("1.")
    return executable is not None


def _measure_peer(peer: str, oci_runtime: str, registry: Registry) -> PeerResults:
    results = {}
    # The peers pass their launcher's signal mask on to containers.
    signal_mask = signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        with RUNTIMES[peer](registry.address, runtime=oci_runtime) as runtime:
            node.wait_until(
                lambda: runtime.cri.is_condition_true("NetworkReady"), f"{peer}'s network"
            )
            runtime.cri.pull_image()
            for name, scenario in SCENARIOS.items():
                try:
                    results[name] = run_probe(runtime.cri, registry, scenario)
                except grpc.RpcError as error:
                    print(f"{peer}, {oci_runtime}, {name}: {error.details()}", file=sys.stderr)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
    return results


def _read_recording(peer: str, oci_runtime: str) -> PeerResults:
    changes = json.loads((_RECORDINGS / f"{peer}-{oci_runtime}.json").read_text())["scenarios"]
    return {
        scenario: {
            name: value
            for name, value in (changes["default"] | changed).items()
            if value is not None
        }
        for scenario, changed in changes.items()
    }


def _write_recording(peer: str, oci_runtime: str, results: PeerResults) -> None:
    """Each scenario but "default" is stored as its changes from that one. null is a removal."""
    default = results["default"]
    changes = {
        scenario: {
            name: properties.get(name)
            for name in sorted(default | properties)
            if scenario == "default" or properties.get(name) != default.get(name)
        }
        for scenario, properties in results.items()
    }
    versions = [
        node.run_command(name, "--version").splitlines()[0].strip() for name in (peer, oci_runtime)
    ]
    text = json.dumps({"versions": versions, "scenarios": changes}, indent=1)
    (_RECORDINGS / f"{peer}-{oci_runtime}.json").write_text(text + "\n")


def record_peers() -> None:
    """Measure each peer on each OCI runtime, and rewrite recordings/."""
    with Registry() as registry:
        for peer in PEERS:
            for oci_runtime in OCI_RUNTIMES:
                _write_recording(peer, oci_runtime, _measure_peer(peer, oci_runtime, registry))


if __name__ == "__main__":
    record_peers()
