from tests.cli_runner import run_cli

__all__ = ["run_cli"]
