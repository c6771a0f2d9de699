import os

import pytest

from cri_shim.linux import process


async def test_stdin_is_passed_and_output_and_exit_code_are_returned():
    result = await process.run_process(["sh", "-c", "cat; echo b >&2; exit 3"], stdin=b"a")
    assert result == (3, b"a", b"b\n")


async def test_children_get_a_clean_environment(monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", "/run/notify")
    assert b"NOTIFY_SOCKET" not in (await process.run_process(["env"])).stdout


async def test_children_get_no_descriptor_that_the_parent_inherited(tmp_path):
    with (tmp_path / "inherited").open("w") as file:
        os.set_inheritable(file.fileno(), True)
        process.set_close_on_exec()
        result = await process.run_process(["ls", "-l", "/proc/self/fd/"])
    assert b"memfd:stdio" in result.stdout
    assert b"inherited" not in result.stdout


async def test_process_is_killed_at_the_timeout():
    with pytest.raises(TimeoutError, match="sleep did not finish"):
        await process.run_process(["sleep", "100"], timeout=0.2)


async def test_process_is_killed_at_the_output_limit():
    with pytest.raises(OSError, match="printed more than 4 MiB"):
        await process.run_process(["yes"])
