"""The list of commands, and the one place where an error becomes a message and an exit status."""

from __future__ import annotations

import importlib
import os
import sys

import click

from .. import __version__
from .._core.errors import ManifestError
from .._core.redact import scrub
from . import output

COMMANDS = ("fetch", "upload", "ls", "verify", "cache", "checkpoints", "sweep", "merge-index", "demo")


class _LazyGroup(click.Group):
    """Loads a command from the file of its name, and only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f".commands.{name}", __package__), name)
        output.use_flags_of(command)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="cleanstop %(version)s")
def cleanstop() -> None:
    """Download, upload and verify datasets. Stopping a command leaves no partial files."""


def dispatch() -> int:
    """Run the command that the arguments name. Returns 0, 1 if something failed, or 2 for wrong usage."""
    try:
        # Windows would otherwise expand ?, * and %VAR% in URLs.
        return cleanstop.main(prog_name="cleanstop", standalone_mode=False, windows_expand_args=False) or 0
    except click.ClickException as error:
        if type(error).__name__ != "NoArgsIsHelpError":  # its message is the help; any other may quote an argument
            vars(error)["message"] = scrub(error.message)
        with output.tolerating(sys.stderr):
            error.show()
        return error.exit_code
    except Exception as error:
        if os.environ.get("CLEANSTOP_TRACEBACK"):
            raise
        output.complain(error)
        output.flush()
        return 2 if isinstance(error, ManifestError) else 1
