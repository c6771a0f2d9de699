"""OCI hooks from hooks.d directories, in the format that CRI-O and Podman read."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import structlog
from msgspec import Meta, Struct, field

from cri_shim.oci.config_decoding import decode_json_config
from cri_shim.oci.config_files import ConfigDirectoryCache, InvalidConfigFile
from cri_shim.oci.spec import Hook, HookStage, Spec
from cri_shim.util import go_json

AbsolutePath = Annotated[str, Meta(pattern="^/")]
EnvironmentEntry = Annotated[str, Meta(pattern="^[^=]+=")]

_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t-\r",
    "upper": "A-Z",
    "word": "_0-9A-Za-z",
    "xdigit": "0-9A-Fa-f",
}

log = structlog.get_logger()


class HookMatchInput(NamedTuple):
    """The properties of a container that a hook's conditions test."""

    executable: str
    annotations: Mapping[str, str]
    has_bind_mounts: bool


class HookCommand(Struct, rename="camel", kw_only=True):
    """The executable of a hook, as a hook file or a CDI spec declares it."""

    path: AbsolutePath
    args: list[str] | None = None
    env: list[EnvironmentEntry] | None = None
    timeout: Annotated[int, Meta(ge=1)] | None = None

    def add_to_spec(self, spec: Spec, stages: Iterable[HookStage]) -> None:
        """Append this hook to each of `stages` in `spec`."""
        # Without `args`, runc would pass the path as argv[0], and crun an empty argv.
        for stage in stages:
            hook = Hook(
                self.path, list(self.args or [self.path]), list(self.env or ()), self.timeout
            )
            spec.hooks.setdefault(stage, []).append(hook)


class HookCondition(Struct, rename="camel"):
    """The `when` object of a hook file."""

    always: bool | None = None
    annotations: dict[str, str] | None = None
    commands: list[str] | None = None
    has_bind_mounts: bool | None = None

    def __post_init__(self) -> None:
        annotations = self.annotations or {}
        for pattern in [*annotations, *annotations.values(), *(self.commands or ())]:
            try:
                _compile_pattern(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        if not self._evaluate_conditions(HookMatchInput("", {}, False)):
            raise ValueError("`when` has no condition")

    def matches(self, match_input: HookMatchInput) -> bool:
        """Return whether `match_input` satisfies every condition."""
        return all(self._evaluate_conditions(match_input))

    def _evaluate_conditions(self, match_input: HookMatchInput) -> list[bool]:
        annotations = match_input.annotations.items()
        results = [
            any(
                _matches_pattern(key_pattern, key) and _matches_pattern(value_pattern, value)
                for key, value in annotations
            )
            for key_pattern, value_pattern in (self.annotations or {}).items()
        ]
        if self.always is not None:
            results.append(self.always)
        if self.has_bind_mounts is not None:
            results.append(self.has_bind_mounts and match_input.has_bind_mounts)
        if self.commands:
            results.append(
                any(_matches_pattern(pattern, match_input.executable) for pattern in self.commands)
            )
        return results


class AnyHookCondition(HookCondition):
    """The conditions of a version 0.1.0 file, of which one is enough."""

    def matches(self, match_input: HookMatchInput) -> bool:
        return any(self._evaluate_conditions(match_input))


class HookFile(Struct, rename="camel"):
    """The top level of a hook file."""

    version: Literal["1.0.0"]
    hook: HookCommand
    when: HookCondition
    stages: Annotated[list[HookStage], Meta(min_length=1)]


class LegacyHookFile(Struct):
    """A file of version 0.1.0, in which three of the lists also have a singular key."""

    hook: AbsolutePath
    version: str = ""
    arguments: list[str] = []
    stages: list[HookStage] = []
    stage: list[HookStage] = []
    cmds: list[str] = []
    cmd: list[str] = []
    annotations: list[str] = []
    annotation: list[str] = []
    has_bind_mounts: bool | None = field(default=None, name="hasbindmounts")

    def to_current_version(self) -> HookFile:
        """Return the equivalent file of version 1.0.0."""
        if not (stages := self.stages + self.stage):
            raise ValueError("`stages` is missing or empty")
        value_patterns = self.annotations + self.annotation
        condition = AnyHookCondition(
            annotations={".*": "|".join(value_patterns)} if value_patterns else None,
            commands=self.cmds + self.cmd,
            has_bind_mounts=self.has_bind_mounts,
        )
        command = HookCommand(path=self.hook, args=[self.hook, *self.arguments])
        return HookFile("1.0.0", command, condition, stages)


class _HookFileVersion(Struct):
    version: str = ""


class HookManager:
    """The hook files in `directories`, of which a later one has priority. All methods block."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self._files = ConfigDirectoryCache(directories, decode_hook_file, ".json")

    def inject_hooks(self, spec: Spec, match_input: HookMatchInput) -> None:
        """Add to `spec` each hook whose conditions `match_input` satisfies."""
        for path, file in self._list_effective_files():
            if isinstance(file, HookFile) and file.when.matches(match_input):
                if error_message := _check_executable(path, file):
                    log.error("configuration file ignored", error=error_message)
                else:
                    file.hook.add_to_spec(spec, file.stages)

    def list_errors(self) -> list[str]:
        """Return an error message for each file that is invalid or whose executable is missing."""
        messages = (
            str(file) if isinstance(file, InvalidConfigFile) else _check_executable(path, file)
            for path, file in self._list_effective_files()
        )
        return list(filter(None, messages))

    def _list_effective_files(self) -> list[tuple[Path, HookFile | InvalidConfigFile]]:
        by_name = {path.name: (path, file) for path, file in self._files.load_files().items()}
        return [by_name[name] for name in sorted(by_name, key=str.lower)]


def decode_hook_file(data: bytes) -> HookFile:
    """Decode `data`, the content of a hook file. Without `version`, it is of version 0.1.0."""
    if go_json.decode_json(data, _HookFileVersion).version in ("", "0.1.0"):
        return decode_json_config(data, LegacyHookFile).to_current_version()
    return decode_json_config(data, HookFile)


def _matches_pattern(pattern: str, text: str) -> bool:
    return _compile_pattern(pattern).search(text) is not None


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `pattern`, expanding POSIX classes such as [[:digit:]], which `re` lacks."""

    def expand_class(match: re.Match[str]) -> str:
        if match[1] not in _POSIX_CLASSES:
            raise re.error(f"unsupported character class {match[0]}")
        return _POSIX_CLASSES[match[1]]

    return re.compile(re.sub(r"\[:(\^?\w+):\]", expand_class, pattern))


def _check_executable(path: Path, file: HookFile) -> str:
    """Return an error message if the executable is missing, as after its package was removed."""
    runs_on_host = set(file.stages) != {"startContainer"}
    if runs_on_host and not os.access(file.hook.path, os.X_OK):
        return f"{path}: the hook {file.hook.path} is not an executable file"
    return ""
