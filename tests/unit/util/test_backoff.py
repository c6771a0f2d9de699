"""Exponential back-off delays."""

from itertools import islice

from cri_shim.util.backoff import generate_delays


def test_delays_double_up_to_the_maximum():
    assert list(islice(generate_delays(1, 10), 6)) == [1, 2, 4, 8, 10, 10]


def test_jitter_varies_delays_within_its_bounds():
    delays = set(islice(generate_delays(4, 4, jitter=0.25), 1000))
    assert 3 <= min(delays) < 4 < max(delays) <= 5
