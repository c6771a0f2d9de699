"""Invariants of the container transition table."""

from graphlib import TopologicalSorter

from cri_shim.api import cri_pb2 as api
from cri_shim.pods.container_state import CRI_STATES, TRANSITIONS, LifecycleEvent, LifecycleState


def test_every_state_has_transitions_and_a_cri_state():
    assert set(TRANSITIONS) == set(CRI_STATES) == set(LifecycleState)


def test_transitions_are_acyclic_and_end_in_removed():
    successors = {state: set(transitions.values()) for state, transitions in TRANSITIONS.items()}
    assert next(iter(TopologicalSorter(successors).static_order())) is LifecycleState.REMOVED
    assert [state for state in LifecycleState if not successors[state]] == [LifecycleState.REMOVED]


def test_running_container_must_exit_before_removal():
    for state, transitions in TRANSITIONS.items():
        if CRI_STATES[state] == api.CONTAINER_RUNNING:
            assert LifecycleEvent.PROCESS_EXITED in transitions
            assert LifecycleEvent.REMOVAL_FINISHED not in transitions
