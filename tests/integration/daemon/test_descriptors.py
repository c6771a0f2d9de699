"""The daemon relies on close-on-exec to keep its descriptors from the programs that it runs."""

import os
import re
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path


def test_every_descriptor_has_close_on_exec(daemon, monkeypatch, tmp_path):
    with (tmp_path / "inherited").open("w") as file, monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", partial(subprocess.Popen, pass_fds=[file.fileno()]))
        shim = daemon()
    cri = shim.cri
    container = cri.start_container(cri.run_default_pod())
    cri.exec_shell(container, "true")
    cri.Exec(container_id=container, cmd=["true"], stdout=True)
    flags_by_target = {}
    for path in Path(f"/proc/{shim.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            target = f"{path.name} {path.readlink()}"
            info = Path(f"/proc/{shim.pid}/fdinfo/{path.name}").read_text()
            if int(path.name) > 2:
                flags_by_target[target] = int(re.search(r"flags:\s+(\d+)", info)[1], 8)
    assert any(target.endswith("/inherited") for target in flags_by_target)
    assert [target for target, flags in flags_by_target.items() if not flags & os.O_CLOEXEC] == []
