"""Pod start with NRI's own sample plugins, which are the same for every runtime."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.bench import BenchmarkContext, require_condition
from testing.node import wait_until
from testing.nri_samples import run_sample_plugin

ROUND_COUNT = 20


class SamplePlugin(NamedTuple):
    """The plugin nri-`name` with `arguments`. `_CHECK_SCRIPT` prints its `adjustment`, if any."""

    name: str
    arguments: tuple[str, ...] = ()
    adjustment: str = ""


# It subscribes to every lifecycle event, so even one plugin splits `create` from `start`.
_TEMPLATE = SamplePlugin("template")
_ADJUSTERS = (
    SamplePlugin("ulimit-adjuster", adjustment="ulimit"),
    SamplePlugin("device-injector", adjustment="device"),
)
_PLUGINS_BY_LABEL = {
    "0": (),
    "1": (_TEMPLATE,),
    "5": (_TEMPLATE, *_ADJUSTERS, _TEMPLATE, _TEMPLATE),
    # A logger prints each message as YAML. That takes it about ten times as long if the message has
    # the container's seccomp policy, which cri-shim and containerd send, and CRI-O does not.
    "5 with loggers": (
        SamplePlugin("logger", ("-set-env=LOGGER",), "env"),
        *_ADJUSTERS,
        SamplePlugin("logger", ("-events=RunPodSandbox,StopPodSandbox,RemovePodSandbox",)),
        SamplePlugin("logger", ("-events=StartContainer,StopContainer,RemoveContainer",)),
    ),
}
_ANNOTATIONS = {
    "ulimits.nri.containerd.io/container.main": "[{type: nofile, soft: 321, hard: 654}]",
    "devices.noderesource.dev/container.main": "[{path: /dev/extra, type: c, major: 1, minor: 5}]",
}
_CHECK_SCRIPT = (
    'test -n "$LOGGER" && echo env; test "$(ulimit -n)" = 321 && echo ulimit;'
    " test -c /dev/extra && echo device; true"
)


def measure_with_plugins(bench: BenchmarkContext) -> None:
    """Time pod start with no plugin, with one and with five, and check their adjustments."""
    require_condition(bench.runtime, "the nri group needs a runtime that it launches")
    for label, plugins in _PLUGINS_BY_LABEL.items():
        with ExitStack() as stack:
            for index, plugin in enumerate(plugins):
                stack.enter_context(run_sample_plugin(plugin.name, index, *plugin.arguments))
            _measure_starts(bench, label, plugins)


def _measure_starts(bench: BenchmarkContext, label: str, plugins: Sequence[SamplePlugin]) -> None:
    cri = bench.cri
    expected_adjustments = [plugin.adjustment for plugin in plugins if plugin.adjustment]

    def start_pod() -> str:
        return cri.start_container(cri.run_default_pod(annotations=_ANNOTATIONS), name="main")

    def is_adjusted(container: str) -> bool:
        adjustments = cri.exec_shell(container, _CHECK_SCRIPT).split()
        cri.remove_created_pods()
        return adjustments == expected_adjustments

    wait_until(lambda: is_adjusted(start_pod()), "the plugins' synchronization")
    for _ in range(ROUND_COUNT):
        with bench.measure_time(f"Pod start: NRI plugins, {label}"):
            container = start_pod()
        require_condition(is_adjusted(container), "a plugin's adjustment is missing")
