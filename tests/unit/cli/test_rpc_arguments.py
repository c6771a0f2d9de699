"""Arguments that a command rejects before it connects to the daemon."""

import pytest
from click.testing import CliRunner

from cri_shim.cli import export, import_, prefetch_list, verify


@pytest.mark.parametrize(
    ("command", "arguments", "expected_message"),
    [
        (verify.command, ["a\udcff"], r"b'a\xff' is not valid UTF-8"),
        (export.command, ["-o", "a.tar", "a\udcff"], r"b'a\xff' is not valid UTF-8"),
        (export.command, ["-o", "a.tar", "--handler", "\udcff", "a"], "is not valid UTF-8"),
        (import_.command, ["--name", "\udcff", "."], "is not valid UTF-8"),
        (import_.command, ["--handler", "\udcff", "."], "is not valid UTF-8"),
        (prefetch_list.command, ["\udcff"], "is not valid UTF-8"),
        (export.command, ["-o", "new/", "a"], "--output is 'new/'; expected the path of a file"),
        (export.command, ["-o", "", "a"], "--output is ''; expected the path of a file"),
    ],
)
def test_invalid_argument_is_a_usage_error(
    tmp_path, monkeypatch, command, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(command, ["--socket", str(tmp_path / "absent.sock"), *arguments])
    assert result.exit_code == 2
    assert expected_message in result.output
    assert not list(tmp_path.iterdir())


def test_archive_path_that_is_not_utf8_is_a_usage_error(tmp_path):
    (archive := tmp_path / "\udcff.tar").touch()
    arguments = ["--socket", str(tmp_path / "absent.sock"), str(archive)]
    result = CliRunner().invoke(import_.command, arguments)
    assert result.exit_code == 2
    assert r"\xff.tar' is not valid UTF-8" in result.output
