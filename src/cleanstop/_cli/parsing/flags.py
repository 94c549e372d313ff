"""The flags that commands share, and their way to the library's keywords."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

import cleanstop

from ..printing import output
from . import completion, options

F = TypeVar("F", bound=Callable[..., Any])

sources = click.argument("arguments", metavar="[SOURCE]...", nargs=-1, shell_complete=completion.files)
jobs = click.option(
    "-j",
    "--jobs",
    "concurrency",
    metavar="N",
    type=int,
    callback=options.count,
    help="How many files to transfer at once.  [default: 16]",
)
header = click.option(
    "-H",
    "--header",
    "headers",
    metavar="'NAME: VALUE'",
    multiple=True,
    callback=options.headers,
    help="Send this HTTP header. It is dropped on a redirect to another site. Repeatable.",
)
attempts = click.option(
    "--attempts",
    metavar="N",
    type=int,
    callback=options.count,
    help="How often to try each file.  [default: 5, or for 75 s if the server is busy or down]",
)
timeout = click.option(
    "--timeout",
    metavar="SECONDS",
    type=float,
    callback=options.seconds,
    help="Time limit for each file, including retries.",
)
if_exists = click.option(
    "--if-exists",
    type=click.Choice(["update", "skip", "overwrite", "error"]),
    help="What to do with an existing file. update replaces it unless it is up to date.  [default: update]",
)
keep_going = click.option("--keep-going", is_flag=True, help="Go on with the other files when one fails.")
max_rate = click.option(
    "--max-rate", metavar="SIZE", callback=options.rate, help="Limit the total speed, in bytes per second, such as 5MB."
)
engine = click.option(
    "--engine",
    type=click.Choice(["auto", "fast", "httpx"]),
    help="The HTTP library. fast is libcurl.  [default: auto]",
)
no_sign_request = click.option("--no-sign-request", is_flag=True, help="Use a public bucket, with no credentials.")
store_option = click.option(
    "--store-option",
    "store_options",
    metavar="KEY=VALUE",
    multiple=True,
    callback=options.store_options,
    help="A setting for the cloud store, such as region=eu-west-1. Repeatable.",
)
keep_paths = click.option(
    "--keep-paths", is_flag=True, help="Name each file by the whole path of its URL, not only the last part."
)
min_free = click.option(
    "--min-free",
    metavar="SIZE",
    callback=options.size_or_auto,
    help="Leave this much of the disk free.  [default: the smaller of 1GiB and 5%]",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one line of JSON per file on stdout.")
quiet = click.option("-q", "--quiet", is_flag=True, help="Print no progress and no summary.")
no_summary = click.option("-q", "--quiet", is_flag=True, help="Print no summary.")
verbose = click.option("-v", "--verbose", is_flag=True, help="Print each file and each retry.")


def manifest(help: str, *, required: bool = False) -> Callable[[F], F]:
    return click.option(
        "-i", "--input", "manifest", metavar="FILE", required=required, shell_complete=completion.files, help=help
    )


def connection(command: F) -> F:
    """Add the flags that say how to reach a server or a store."""
    for flag in (store_option, no_sign_request, engine, timeout, attempts, header):
        command = flag(command)
    return command


def selection(command: F) -> F:
    """Add the flags that choose files by name."""
    for name, text in (
        ("--exclude", "Skip files whose relative path matches. Repeatable; it overrides --include."),
        ("--include", "Only include files whose relative path matches, such as '*.json'. Repeatable."),
    ):
        command = click.option(name, metavar="PATTERN", multiple=True, callback=options.patterns, help=text)(command)
    return command


def set_verbosity(quiet: bool, verbose: bool) -> None:
    if quiet and verbose:
        raise click.UsageError("give --quiet or --verbose, not both")
    if verbose:
        output.show_log()


def keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """Without the flags that were left out, so that the library's defaults hold."""
    given = {name: value for name, value in flags.items() if value is not None}
    given["errors"] = "continue" if given.pop("keep_going", False) else "raise"
    if given.pop("no_sign_request", False):
        given["store_options"] = given.get("store_options", {}) | {"skip_signature": True}
    if limits := {name: given.pop(name) for name in ("attempts", "timeout") if name in given}:
        given["retry"] = cleanstop.retrying(**limits)
    return given
