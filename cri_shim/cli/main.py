"""The `cri-shim` command."""

from importlib import import_module
from typing import Any

import click

from cri_shim import __version__
from cri_shim.errors import StartupError

_SUMMARIES = {
    "serve": "Serve the CRI.",
    "doctor": "Check that this machine can run pods, and suggest fixes.",
    "config": "Print, check or convert the configuration.",
    "demo": "Run one pod, and show how to use the socket.",
    "import": "Load images from archives.",
    "export": "Write images to an OCI archive.",
    "pulls": "List queued and running image pulls.",
    "prefetch-list": "Print what a start has read from a lazy image.",
    "df": "Show disk usage by image, layer and container.",
    "verify": "Find and repair damaged image layers.",
    "exec": "Run a command in a container, as any user.",
    "rootless": "Run a node as an ordinary user.",
    "reset": "Remove every pod, image and record from this node.",
    "completion": "Print a shell's completion script.",
}


class _LazyGroup(click.Group):
    """Lists placeholder commands, and imports only the module of the invoked one."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            module = "import_" if name == "import" else str(name).replace("-", "_")
            command = import_module(f"cri_shim.cli.{module}").command
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently on this error
        except (StartupError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    "cri-shim",
    cls=_LazyGroup,
    commands=[click.Command(name, short_help=summary) for name, summary in _SUMMARIES.items()],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="cri-shim %(version)s")
def main() -> None:
    """A Kubernetes container runtime that drives runc or crun."""
