"""`cri-shim completion`."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {shell.name: shell for shell in (BashComplete, FishComplete, ZshComplete)}


@click.command("completion")
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    For this bash: source <(cri-shim completion bash)
    """
    root = context.find_root().command
    click.echo(_SHELLS[shell](root, {}, "cri-shim", "_CRI_SHIM_COMPLETE").source())
