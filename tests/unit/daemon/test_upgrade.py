"""Deciding whether a replaced installation is complete."""

import sys

from cri_shim.daemon import upgrade


async def test_an_installation_is_incomplete_until_its_script_exists(tmp_path, monkeypatch):
    script_path = tmp_path / "cri-shim"
    monkeypatch.setattr(sys, "argv", [str(script_path), "serve"])
    monkeypatch.setattr(upgrade, "_CHECK_SCRIPT", "pass")
    assert await upgrade._find_start_error() == f"{script_path} is missing"
    script_path.touch()
    assert await upgrade._find_start_error() == ""
