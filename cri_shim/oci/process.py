"""The arguments, environment, working directory and stop signal of a container's process."""

import re
import signal
from collections.abc import Iterable, Sequence
from typing import cast

import msgspec
import structlog

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest
from cri_shim.oci.image_config import ImageConfig
from cri_shim.oci.spec import ConsoleSize, User, decode_process, normalize_container_path

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEFAULT_TERM = "TERM=xterm"
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # as the surrogateescape handler decodes it

# The real-time range as the C libraries in images number it.
_SIGRTMIN = 34
_SIGRTMAX = 64
_SIGNAL_NUMBERS = (
    {name: int(number) for name, number in signal.Signals.__members__.items()}
    | {"SIGRTMIN": _SIGRTMIN, "SIGRTMAX": _SIGRTMAX}
    | {f"SIGRTMIN+{offset}": _SIGRTMIN + offset for offset in range(1, _SIGRTMAX - _SIGRTMIN)}
    | {f"SIGRTMAX-{offset}": _SIGRTMAX - offset for offset in range(1, _SIGRTMAX - _SIGRTMIN)}
)
_CRI_SIGNAL_NUMBERS = {
    value: _SIGNAL_NUMBERS[name.removeprefix("SIGNAL_").replace("PLUS", "+").replace("MINUS", "-")]
    for name, value in cri.Signal.items()
    if value
}

log = structlog.get_logger()


def build_arguments(config: cri.ContainerConfig, image: ImageConfig) -> list[str]:
    """Return the argv from `command` and `args` in `config`, with defaults from `image`."""
    if config.command:
        return _validate_command([*config.command, *config.args])
    entrypoint = [] if image.entrypoint == [""] else image.entrypoint or []
    if command := [*entrypoint, *(config.args or image.cmd or [])]:
        return _validate_command(command)
    raise InvalidRequest("no command specified, by the container or by its image")


def get_working_directory(config: cri.ContainerConfig, image: ImageConfig) -> str:
    """Return the working directory from `config`, else from `image`, else the root."""
    directory = config.working_dir or image.working_dir or "/"
    if "\0" in directory:
        raise InvalidRequest(f"working_dir {directory!r} contains a NUL character")
    return normalize_container_path(directory)


def build_environment(config: cri.ContainerConfig, image: ImageConfig, hostname: str) -> list[str]:
    """Return the default variables, overridden by those of `image`, then by those of `config`."""
    defaults = [f"PATH={DEFAULT_PATH}", f"HOSTNAME={hostname}"]
    if config.tty:
        defaults.append(_DEFAULT_TERM)
    # Some image builders write entries without a value, which runc rejects.
    image_entries = [entry for entry in image.env or () if entry.find("=") > 0]
    return merge_environment(defaults, image_entries, map(_format_variable, config.envs))


def merge_environment(*layers: Iterable[str]) -> list[str]:
    """Merge `layers` of NAME=value entries. The last entry for a name wins."""
    merged = {entry.partition("=")[0]: entry for layer in layers for entry in layer}
    for name, entry in merged.items():
        if "\0" in entry:  # the runtime's error message would quote the value, which may be secret
            raise InvalidRequest(f"the environment variable {name!r} contains a NUL byte")
    return list(merged.values())


def build_exec_process(
    process: bytes,
    command: Sequence[str],
    *,
    tty: bool,
    terminal_size: tuple[int, int] | None,
    user: User | None = None,
) -> bytes:
    """Return the container's stored `process` JSON with `command` as its argv.

    `terminal_size` is (width, height), and applies only with `tty`. `user` replaces the user.
    """
    if not command:
        raise InvalidRequest("cmd is empty")
    exec_process = decode_process(process)
    exec_process.args = _validate_command(command)
    exec_process.terminal = tty
    exec_process.user = user or exec_process.user
    if tty:
        exec_process.env = merge_environment([_DEFAULT_TERM], exec_process.env)
        if terminal_size:
            exec_process.console_size = ConsoleSize(*terminal_size)
    return msgspec.json.encode(exec_process)


def get_oom_score_adj(process: bytes) -> int:
    """Return `oomScoreAdj` from the stored `process` JSON. crun ignores that field in an exec."""
    return decode_process(process).oom_score_adj


def convert_signal_to_cri(number: int) -> cri.Signal:
    """Return the CRI enum value of signal `number`. Of two aliases, the first is the usual one."""
    values = (value for value, candidate in _CRI_SIGNAL_NUMBERS.items() if candidate == number)
    return cast("cri.Signal", next(values, cri.SIGNAL_RUNTIME_DEFAULT))


def resolve_stop_signal(requested: int, from_image: str | None) -> int:
    """Return the number of the CRI signal `requested`, else of `from_image`, else of SIGTERM."""
    if requested:
        if requested not in _CRI_SIGNAL_NUMBERS:
            raise InvalidRequest(f"stop_signal {requested} is not a signal")
        return _CRI_SIGNAL_NUMBERS[requested]
    text = (from_image or "SIGTERM").upper()
    if re.fullmatch(r"\+?[0-9]{1,20}", text):
        number = int(text)
    else:
        number = _SIGNAL_NUMBERS.get("SIG" + text.removeprefix("SIG"), 0)
    if 1 <= number <= _SIGRTMAX:
        return number
    # containerd and CRI-O run such an image, and CRI-O stops it with SIGTERM.
    log.warning("the image's StopSignal is not a signal; using SIGTERM", stop_signal=text[:100])
    return int(signal.SIGTERM)


def _format_variable(variable: cri.KeyValue) -> str:
    if not variable.key or "=" in variable.key:
        name = variable.key.partition("=")[0]
        raise InvalidRequest(f"envs: the name {name!r} is empty or is followed by '='")
    # JSON cannot encode invalid UTF-8, but Kubernetes expects a pod with a binary Secret to start.
    # Replace each invalid byte as Go does, so that the value is the same under every CRI runtime.
    value = _ESCAPED_BYTE.sub("\ufffd", variable.value.decode(errors="surrogateescape"))
    if value.encode() != variable.value:
        log.warning("bytes that are not UTF-8 are replaced in a variable", variable=variable.key)
    return f"{variable.key}={value}"


def _validate_command(command: Sequence[str]) -> list[str]:
    if not command[0]:
        raise InvalidRequest("the command's executable is an empty string")
    for index, argument in enumerate(command):
        if "\0" in argument:
            raise InvalidRequest(f"argument {index} of the command contains a NUL character")
    return list(command)
