from contextlib import suppress

from cri_shim.linux import mounts, syscalls
from tests.unit.audit.test_log import TARGET, list_events, record_exec, record_probe


async def test_full_disk_blocks_no_session_and_loses_no_record(node, create_harness):
    original = create_harness("audit.arguments = true")
    restarted = create_harness()
    disk = original.config.root
    disk.mkdir()
    syscalls.mount("tmpfs", disk, "tmpfs", data="size=64k")
    try:
        await record_exec(original)
        with suppress(OSError):
            (disk / "filler").write_bytes(bytes(1 << 20))
        long_command = ["x" * 5000]  # more than the free space in the log's last page
        await record_exec(original, command=long_command)
        await original.audit.record_port_connection(TARGET, 80)
        await record_probe(original, command=long_command)
        assert list_events(original) == ["start", "end"]
        (disk / "filler").unlink()
        await record_exec(restarted)
        session_types = [record["kind"] for record in restarted.read_audit_records()]
        assert session_types == ["exec"] * 4 + ["port-forward"] + ["exec-sync"] * 2 + ["exec"] * 2
    finally:
        mounts.unmount(disk)
