"""A process sees the same in cri-shim as in containerd and CRI-O, but for listed differences."""

import pytest

from conformance.differential.differences import DIFFERENCES, find_unexpected_differences
from conformance.differential.peers import OCI_RUNTIMES, PEERS, get_peer_results
from conformance.differential.probe import run_probe
from conformance.differential.scenarios import SCENARIOS
from testing.node import REPOSITORY_ROOT


@pytest.fixture(scope="module")
def peer_results(request, registry):
    option = request.config.option
    if option.cri != "cri-shim" or option.oci_runtime not in OCI_RUNTIMES:
        pytest.skip("compares a cri-shim that the suite launched with runc or crun")
    return {peer: get_peer_results(peer, option.oci_runtime, registry) for peer in PEERS}


@pytest.mark.timeout(func_only=True)  # measuring installed peers is not part of one case
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_process_environment_matches_peers(cri, registry, peer_results, scenario):
    expected = {
        peer: results[scenario] for peer, results in peer_results.items() if scenario in results
    }
    if SCENARIOS[scenario].has_user_namespace:
        features = cri.Status().runtime_handlers[0].features
        if not (features.user_namespaces and expected):
            pytest.skip("the OCI runtime, or the one that was recorded, has no user namespaces")
    assert expected
    actual = run_probe(cri, registry, SCENARIOS[scenario])
    messages = [
        message
        for peer, properties in expected.items()
        for message in find_unexpected_differences(peer, scenario, actual, properties)
    ]
    assert not messages, "\n".join(messages)


def test_each_accepted_difference_is_documented():
    manual = (REPOSITORY_ROOT / "docs/migrating.md").read_text()
    assert [
        entry.properties for entry in DIFFERENCES if f"`{entry.properties}`" not in manual
    ] == []
