"""Parsing of cgroup and procfs files, and CPU rates."""

from cri_shim.cgroups import stats, stats_v1, stats_v2
from cri_shim.stats import network_stats
from cri_shim.stats.collector import CpuRate

SECOND = 1_000_000_000


def test_counters_match_whole_names():
    counters = stats.FlatKeyedFile(b"inactive_file 1\nfile_mapped 2\nfile 3\n")
    assert [counters[name] for name in (b"inactive_file", b"file", b"active_file")] == [1, 3, 0]


def test_missing_and_unlimited_limits_are_none(tmp_path):
    path = tmp_path / "limit"
    assert stats.read_limit(str(path)) is None
    for text, value in {"max": None, "-1": None, "9223372036854771712": None, "0": 0}.items():
        path.write_text(f"{text}\n")
        assert stats.read_limit(str(path)) == value


def test_pressure_totals_are_nanoseconds():
    text = b"some avg10=1.50 avg60=0.25 avg300=0.00 total=12\n"
    assert stats_v2.parse_pressure(text) == {"some": (1.5, 0.25, 0, 12_000)}


def test_device_counters_are_equal_on_cgroup_v1_and_v2():
    v1_counters = stats_v1.parse_devices(
        b"8:0 Read 10\n8:0 Write 20\n8:0 Sync 30\nTotal 30\n", b"8:0 Read 1\n8:0 Write 2\nTotal 3\n"
    )
    v2_counters = stats_v2.parse_devices(
        b"7:0 \n8:0 rbytes=10 wbytes=20 rios=1 wios=2 dbytes=0 dios=0\n"
    )
    assert v1_counters == v2_counters == {"8:0": (10, 20, 1, 2)}


def test_eth0_is_first_and_idle_fallback_tunnels_are_omitted():
    busy = " ".join(map(str, range(1, 17)))
    idle = " 0" * 16
    table = f"head\nhead\n    lo: {busy}\n tunl0:{idle}\n  net1:{idle}\n  eth0:{busy}\n"
    assert network_stats.parse_net_dev(table.encode()) == [
        ("eth0", (1, 2, 3, 4), (9, 10, 11, 12)),
        ("net1", (0, 0, 0, 0), (0, 0, 0, 0)),
    ]


def test_a_rate_needs_two_samples_and_is_steady_between_close_calls():
    rate = CpuRate()
    assert rate.compute_nano_cores(SECOND, 0) is None
    assert rate.compute_nano_cores(SECOND + 1_000_000, 4_000_000) is None
    assert rate.compute_nano_cores(11 * SECOND, 5 * SECOND) == SECOND // 2
    assert 0.49 < rate.compute_nano_cores(11 * SECOND + 1000, 5 * SECOND) / SECOND <= 0.5
    assert rate.compute_nano_cores(21 * SECOND, 5 * SECOND) == 0


def test_decreasing_cpu_usage_resets_the_rate():
    rate = CpuRate()
    rate.compute_nano_cores(SECOND, 5 * SECOND)
    assert rate.compute_nano_cores(2 * SECOND, SECOND) is None
    assert rate.compute_nano_cores(3 * SECOND, 2 * SECOND) == SECOND
