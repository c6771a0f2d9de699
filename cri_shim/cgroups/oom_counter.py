"""A cgroup's count of OOM kills. The keeper imports this module, so it imports nothing."""


def read_oom_kill_count(counter_path: str) -> int | None:
    """Return `oom_kill` from `counter_path`: `memory.events` (v2) or `memory.oom_control` (v1).

    Return None if the file cannot be read, as after the cgroup's removal, or has no such key.
    """
    try:
        with open(counter_path, "rb", buffering=0) as file:
            return parse_oom_kill_count(file.read())
    except OSError:
        return None


def parse_oom_kill_count(content: bytes) -> int | None:
    """Return the value of the `oom_kill` line in `content`, or None if there is none."""
    for line in content.splitlines():
        if line.startswith(b"oom_kill "):
            return int(line.split()[1])
    return None
