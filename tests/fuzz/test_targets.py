"""Each fuzz target's invariants hold for its seeds, and for reproducible mutations of them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.targets import TARGETS

DELIMITERS = [b"\0", b"\xff" * 4, b"\r\n", b"-1", b"9" * 30, b'"', b"\\", b"/..", b":", b"~"]
# Each is an offset, the number of bytes to delete there, and the bytes to insert.
EDITS = st.lists(
    st.tuples(
        st.integers(0, 4095),
        st.none() | st.integers(0, 16),
        st.binary(max_size=8) | st.sampled_from(DELIMITERS),
    ),
    min_size=1,
    max_size=4,
)


def apply_edits(seed, edits):
    """Return `seed` after `edits`. A deletion count of None overwrites, preserving alignment."""
    data = bytearray(seed)
    for offset, deleted_count, inserted in edits:
        start = offset % (len(data) + 1)
        data[start : start + (len(inserted) if deleted_count is None else deleted_count)] = inserted
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_invariants_hold_for_seeds(name):
    for seed in TARGETS[name].seeds:
        TARGETS[name].check(seed)


@pytest.mark.parametrize("name", TARGETS)
@settings(max_examples=300)
@given(data=st.data(), edits=EDITS)
def test_invariants_hold_for_mutated_seeds(name, data, edits):
    target = TARGETS[name]
    target.check(apply_edits(data.draw(st.sampled_from(target.seeds)), edits))
