"""Run groups of scenarios against one runtime. As a command, it prints JSON."""

import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import msgspec

from benchmarks.bench import BenchmarkContext
from benchmarks.results import BenchmarkRun
from benchmarks.scenarios import GROUPS
from testing.client import Client
from testing.node import wait_until
from testing.registry import Registry
from testing.runtimes import RUNTIMES


def run_scenarios(run: BenchmarkRun, groups: Sequence[str]) -> BenchmarkRun:
    """Run the scenarios of `groups`, add their results to `run`, and return it.

    `run.runtime` is the name of a runtime to launch, or the path of a socket.
    """
    with ExitStack() as stack:
        registry = stack.enter_context(Registry())
        runtime = None
        if runtime_class := RUNTIMES.get(run.runtime):
            runtime = runtime_class(
                registry.address,
                runtime=run.oci_runtime,
                network=run.network,
                has_nri="nri" in groups,
            )
            stack.enter_context(runtime)
        socket = runtime.socket if runtime else Path(run.runtime)
        cri = Client(socket, image=f"{registry.address}/library/busybox:latest")
        stack.callback(shutil.rmtree, cri.log_root)
        version = cri.Version()
        run.version = f"{version.runtime_name} {version.runtime_version}"
        wait_until(lambda: cri.is_condition_true("NetworkReady"), "the runtime's network")
        cri.pull_image()
        stack.callback(cri.RemoveImage, image={"image": cri.image})
        bench = BenchmarkContext(cri, registry, runtime)
        for scenario in chain.from_iterable(GROUPS[group] for group in groups):
            name = f"{scenario.__module__.rpartition('.')[2]}.{scenario.__name__}"
            print(f"{run.runtime} {run.oci_runtime} {run.network}: {name}", file=sys.stderr)
            try:
                scenario(bench)
                run.measurements |= bench.summarize_samples()
            except Exception as error:  # a failed scenario must not prevent the others
                run.errors[name] = " ".join(str(error).split())[:500]
            finally:
                bench.samples.clear()
                cri.remove_created_pods()
    return run


if __name__ == "__main__":
    finished = run_scenarios(msgspec.json.decode(sys.argv[1], type=BenchmarkRun), sys.argv[2:])
    sys.stdout.buffer.write(msgspec.json.encode(finished))
