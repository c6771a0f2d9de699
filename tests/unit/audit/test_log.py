import asyncio
import json
import os
import threading
import tracemalloc
from contextlib import suppress
from datetime import datetime

import pytest

from cri_shim.api import cri_pb2 as cri
from cri_shim.audit import log, log_file
from cri_shim.audit.fields import RequestTarget
from cri_shim.audit.log import AuditFailed
from cri_shim.errors import DeadlineExceeded, RuntimeFailed

POD = cri.PodSandboxConfig(metadata={"name": "web", "namespace": "shop", "uid": "u1"})
TARGET = RequestTarget("p1", POD, "c1", "main")


async def record_exec(harness, **details):
    async with harness.audit.record_session("exec", TARGET, **details) as result:
        result.exit_code = 0


async def record_probe(harness, exit_code=0, command=("check",), target=TARGET):
    async with harness.audit.record_exec_sync(target, command) as result:
        result.exit_code = exit_code


def list_events(harness):
    return [record["event"] for record in harness.read_audit_records()]


async def test_session_start_and_end_are_recorded(create_harness):
    harness = create_harness("audit.arguments = true")
    command = ["sh", '-c\n{"event": "forged"}']
    async with harness.audit.record_session("exec", TARGET, command=command, tty=False) as result:
        (start,) = harness.read_audit_records()
        result.exit_code = 0
    end = harness.read_audit_records()[1]
    assert datetime.fromisoformat(start.pop("time")) <= datetime.fromisoformat(end.pop("time"))
    assert start == {
        "event": "start",
        "kind": "exec",
        "namespace": "shop",
        "pod": "web",
        "pod_uid": "u1",
        "pod_id": "p1",
        "container": "main",
        "container_id": "c1",
        "command": command,
        "argument_count": 1,
        "tty": False,
        "session": end["session"],
    }
    assert end == start | {"event": "end", "result": "completed", "exit_code": 0}
    assert harness.audit_log_path.stat().st_mode & 0o777 == 0o600


async def test_non_utf8_error_is_recorded(create_harness):
    harness = create_harness()
    with pytest.raises(RuntimeFailed):
        async with harness.audit.record_session("exec", TARGET):
            raise RuntimeFailed(os.fsdecode(b"cannot open caf\xe9"))
    assert harness.read_audit_records()[1]["error"] == "cannot open caf?"


async def test_repeats_are_counted_by_result(create_harness):
    harness = create_harness()
    for exit_code in (0, 0, 0, 1):
        await record_probe(harness, exit_code)
    with suppress(DeadlineExceeded):
        async with harness.audit.record_exec_sync(TARGET, ["check"]):
            raise DeadlineExceeded("slow")
    await record_probe(harness, command=["other"])
    await record_probe(harness, target=TARGET._replace(container_id="c2"))
    assert list_events(harness) == ["start", "end"] * 3
    await harness.audit.close()
    repeats = harness.read_audit_records()[-1]
    assert (repeats["command"], repeats["count"]) == (["check"], 4)
    assert repeats["results"] == {"exit 0": 2, "exit 1": 1, "timed-out": 1}


async def test_every_run_is_counted_across_reports(create_harness):
    harness = create_harness("audit.repeat_interval = 0.002")
    run_count = 0
    while run_count < 50 or "repeats" not in list_events(harness):
        await record_probe(harness)
        async with harness.audit.record_exec_sync(TARGET, ["check"]):
            await asyncio.sleep(0.003)
        run_count += 2
    await harness.audit.close()
    counts = [
        record.get("count", record["event"] == "start") for record in harness.read_audit_records()
    ]
    assert sum(counts) == run_count


async def test_only_debug_containers_are_recorded(create_harness):
    harness = create_harness()
    linux_config = {
        "security_context": {"namespace_options": {"pid": cri.TARGET, "target_id": "c1"}}
    }
    debug_config = cri.ContainerConfig(
        metadata={"name": "debugger"}, command=["sh"], linux=linux_config
    )
    debug_config.envs.add(key="TOKEN", value=b"hunter2")
    for config in (cri.ContainerConfig(), debug_config):
        async with harness.audit.record_container_creation(
            RequestTarget("p1", POD), config
        ) as result:
            result.container_id = "c2"
    start, end = harness.read_audit_records()
    assert (start["container"], start["target_id"], end["container_id"]) == ("debugger", "c1", "c2")
    assert "hunter2" not in harness.audit_log_path.read_text()


async def test_logrotate_may_move_or_truncate_the_log(create_harness):
    harness = create_harness()
    await record_exec(harness)
    for rotate in (lambda path: path.rename(f"{path}.1"), lambda path: path.write_text("")):
        rotate(harness.audit_log_path)
        await record_exec(harness)
        assert list_events(harness) == ["start", "end"]


async def test_rotation_bounds_log_size(create_harness):
    harness = create_harness("audit = {max_bytes = 1000, keep = 2}")
    for number in range(30):
        await record_exec(harness, number=number)
    files = sorted(harness.audit_log_path.parent.iterdir(), reverse=True)
    assert [file.name for file in files] == ["audit.log.2", "audit.log.1", "audit.log"]
    assert all(file.stat().st_size <= 1000 for file in files)
    recorded_numbers = [
        json.loads(line)["number"] for file in files for line in file.read_text().splitlines()
    ]
    assert recorded_numbers == [number // 2 for number in range(60)][-len(recorded_numbers) :]


async def test_disabled_audit_writes_no_file(create_harness):
    harness = create_harness("audit.enabled = false")
    await record_exec(harness)
    assert not harness.audit_log_path.exists()


async def test_backlog_is_written_before_new_records(create_harness):
    harness = create_harness()
    await record_exec(harness)
    harness.audit_log_path.unlink()
    harness.audit_log_path.mkdir()
    await record_probe(harness)
    harness.audit_log_path.rmdir()
    await record_exec(harness)
    assert [record["kind"] for record in harness.read_audit_records()] == ["exec-sync"] * 2 + [
        "exec"
    ] * 2


async def test_new_probe_is_rejected_if_log_and_backlog_fail(create_harness, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_BACKLOG_BYTES", 0)
    harness = create_harness()
    harness.audit_log_path.mkdir(parents=True)
    for _ in range(2):
        with pytest.raises(AuditFailed):
            await record_probe(harness)


async def test_container_exit_frees_its_tracked_commands(create_harness, monkeypatch):
    monkeypatch.setattr("cri_shim.audit.exec_sync_counter.MAX_TRACKED_COMMANDS", 1)
    harness = create_harness()
    await record_probe(harness, target=(exited_target := TARGET._replace(container_id="c2")))
    harness.audit.record_container_exit(exited_target, cri.ContainerConfig(), 0)
    for _ in range(3):
        await record_probe(harness)
    assert list_events(harness) == ["start", "end"] * 2


async def test_backlog_is_bounded_and_drains_without_new_record(create_harness, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_BACKLOG_BYTES", 5000)
    monkeypatch.setattr(log, "DRAIN_INTERVAL_SECONDS", 0.01)
    harness = create_harness()
    session_count = 0
    backlog = harness.config.state / "audit.backlog"
    harness.audit_log_path.mkdir(parents=True)
    with pytest.raises(AuditFailed, match=r"audit\.log: Is a directory.*backlog is full"):
        while session_count < 100:
            await record_exec(harness)
            session_count += 1
    assert 4000 < backlog.stat().st_size <= 5000
    harness.audit_log_path.rmdir()
    async with asyncio.timeout(60):
        while backlog.exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    assert list_events(harness).count("start") == session_count


async def test_blocked_log_delays_no_session_and_queues_nothing(create_harness, monkeypatch):
    harness = create_harness()
    unblocked = threading.Event()
    append_atomically = log_file._append_atomically

    def append_after_unblock(path, lines):
        if path == harness.audit_log_path:
            unblocked.wait()
        append_atomically(path, lines)

    monkeypatch.setattr(log_file, "_append_atomically", append_after_unblock)
    monkeypatch.setattr(log_file, "WRITE_TIMEOUT_SECONDS", 1)
    tracemalloc.start()
    try:
        for index in range(100):
            await record_exec(harness, index=index, padding="x" * 10_000)
        assert tracemalloc.get_traced_memory()[0] < 500_000
    finally:
        tracemalloc.stop()
        unblocked.set()
    async with asyncio.timeout(60):
        while (harness.config.state / "audit.backlog").exists():
            await harness.audit.record_denial("Exec", TARGET)
    ends = [record["index"] for record in harness.read_audit_records() if record["event"] == "end"]
    assert ends == list(range(100))


async def test_backlog_of_an_earlier_daemon_drains_without_new_record(create_harness, monkeypatch):
    monkeypatch.setattr(log, "DRAIN_INTERVAL_SECONDS", 0.01)
    earlier = create_harness()
    earlier.audit_log_path.mkdir(parents=True)
    await record_exec(earlier)
    await earlier.audit.close()
    earlier.audit_log_path.rmdir()
    harness = create_harness()
    async with asyncio.timeout(60):
        while (harness.config.state / "audit.backlog").exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    assert list_events(harness) == ["start", "end"]
