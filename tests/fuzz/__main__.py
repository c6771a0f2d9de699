"""Fuzz each parser: uv run --with atheris python -m tests.fuzz [SECONDS [TARGET]]"""

import subprocess
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["cri_shim"]):
    from tests.fuzz.targets import TARGETS


def run_target(seconds: str, name: str) -> None:
    """Fuzz the target `name` for `seconds`, then exit.

    libFuzzer saves a failing input in the current directory.
    """
    corpus = Path(__file__).parents[2] / ".fuzz_cache" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(TARGETS[name].seeds):
        (corpus / f"seed-{index}").write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-timeout=10", "-max_len=8192", "-verbosity=0"]
    atheris.Setup([name, *limits, "-print_final_stats=1", str(corpus)], TARGETS[name].check)
    atheris.Fuzz()


match sys.argv[1:]:
    case [seconds, name]:
        run_target(seconds, name)
    case arguments:
        command = [sys.executable, "-m", "tests.fuzz", *(arguments or ["60"])]
        failed = [name for name in TARGETS if subprocess.call([*command, name])]
        sys.exit(f"failed targets: {', '.join(failed)}" if failed else None)
