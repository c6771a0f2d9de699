"""Reading the errors in CRIU's log."""

from cri_shim.runtime.oci_backend import read_criu_errors


async def test_the_first_error_lines_are_returned(tmp_path):
    (log_path := tmp_path / "dump.log").write_bytes(b"ok\nError \xff\nError 2\nError 3\nError 4\n")
    assert await read_criu_errors(log_path) == ["Error \ufffd", "Error 2", "Error 3"]


async def test_a_missing_log_has_no_errors(tmp_path):
    assert await read_criu_errors(tmp_path / "dump.log") == []
