from cri_shim.cgroups.oom_counter import read_oom_kill_count


def test_count_is_read_by_its_exact_key(tmp_path):
    file = tmp_path / "memory.oom_control"
    assert read_oom_kill_count(str(file)) is None
    file.write_text("oom_kill_disable 1\nunder_oom 0\n")
    assert read_oom_kill_count(str(file)) is None
    file.write_text("oom_kill_disable 1\nunder_oom 0\noom_kill 3\n")
    assert read_oom_kill_count(str(file)) == 3
