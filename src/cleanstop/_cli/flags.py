"""The flags that commands share, and their way to the library's keywords.

Values are checked here, so that an error names the flag.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import click

import cleanstop

from .._core import units
from .._core.contexts import contextmanager
from .._core.errors import ManifestError
from .._core.urls import scheme_of
from .._disk.target import local_path
from . import output
from .output import with_flags

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([\t -~]*)", re.ASCII)
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _checked(parse: Callable[[Any], object]) -> Callable[[click.Context, click.Parameter, Any], object]:
    def callback(ctx: click.Context, param: click.Parameter, value: Any) -> object:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _headers(lines: tuple[str, ...]) -> dict[str, str] | None:
    found: dict[str, str] = {}
    for line in lines:
        if not (match := _HEADER.fullmatch(line)):
            raise ValueError("it must be 'Name: value', in ASCII, on one line")  # not echoed: it may hold a token
        name, value = match[1].lower(), match[2].strip()
        found[name] = f"{found[name]}{'; ' if name == 'cookie' else ', '}{value}" if name in found else value
    return found or None


def _hosts(patterns: tuple[str, ...]) -> tuple[str, ...] | None:
    if not patterns:
        return None
    from .._stores.trust import checked_hosts

    return checked_hosts(patterns)


def _store_options(pairs: tuple[str, ...]) -> dict[str, Any] | None:
    found: dict[str, Any] = {}
    for pair in pairs:
        if not (match := re.fullmatch(r"(?:(\w+)\.)?([\w-]+)=(.*)", pair, re.DOTALL)):
            raise ValueError("it must be KEY=VALUE, such as region=eu-west-1")  # not echoed: it may hold a secret
        group, key, text = match.groups()
        within = found.setdefault(group, {}) if group else found
        if not isinstance(within, dict):
            raise ValueError(f"give {group} or {group}.{key}, not both")
        within[key.replace("-", "_")] = text
    return found or None


def _size_as_typed(text: str) -> str:
    """Errors repeat it in the user's own units."""
    units.size(text, "it")
    return text


def _file_name(text: str) -> str:
    if scheme_of(text):  # as in curl -O URL
        raise ValueError("it takes the name to save under, not a URL. Without -O, a file keeps its own name")
    return local_path(text, "it")


def age(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+)([smhd]?)", text, re.ASCII)):
        raise click.BadParameter(f"it must be seconds, or a time such as 30m, 12h or 7d, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"it must be a whole number or auto, not {text!r}")
    return int(text)


count = _checked(lambda value: units.count(value, "it"))
seconds = _checked(lambda value: units.positive(value, "it"))
count_or_auto = _checked(lambda text: text if text == "auto" else units.count(_whole(text), "it"))
size = _checked(_size_as_typed)
size_or_auto = _checked(lambda text: text if text == "auto" else _size_as_typed(text))
rate = _checked(lambda text: units.count(units.size(text.removesuffix("/s"), "it"), "it"))
patterns = _checked(lambda given: given or None)
headers = _checked(_headers)
store_options = _checked(_store_options)
file_name = _checked(_file_name)
path = _checked(lambda text: local_path(text, "it"))


@contextmanager
def usage_errors() -> Iterator[None]:
    """Treat the library's refusal of an argument as wrong usage."""
    try:
        yield
    except ManifestError:
        raise
    except (ValueError, TypeError) as error:
        raise click.UsageError(with_flags(str(error)), click.get_current_context()) from None


# Completion for values that may be a path or a URL, and so cannot be a click.Path.
def files(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
    return click.Path().shell_complete(ctx, param, incomplete)


def folders(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
    return click.Path(file_okay=False).shell_complete(ctx, param, incomplete)


F = TypeVar("F", bound=Callable[..., Any])

sources = click.argument("arguments", metavar="[SOURCE]...", nargs=-1, shell_complete=files)
jobs = click.option(
    "-j",
    "--jobs",
    "concurrency",
    metavar="N",
    type=int,
    callback=count,
    help="How many files to transfer at once.  [default: 16]",
)
header = click.option(
    "-H",
    "--header",
    "headers",
    metavar="'NAME: VALUE'",
    multiple=True,
    callback=headers,
    help="Send this HTTP header. Redirects, mirrors and manifests do not take it to another site. Repeatable.",
)
trusted_host = click.option(
    "--trusted-host",
    "trusted_hosts",
    metavar="PATTERN",
    multiple=True,
    callback=_checked(_hosts),
    help="Another host that may have your headers and logins, such as '*.example.com'. Repeatable.",
)
attempts = click.option(
    "--attempts",
    metavar="N",
    type=int,
    callback=count,
    help="How often to try each file.  [default: 5, or for 75 s if the server is busy or down]",
)
timeout = click.option(
    "--timeout",
    metavar="SECONDS",
    type=float,
    callback=seconds,
    help="Time limit for each file, including retries.",
)
if_exists = click.option(
    "--if-exists",
    type=click.Choice(["update", "skip", "overwrite", "error"]),
    help="What to do with an existing file. update replaces it unless it is up to date.  [default: update]",
)
keep_going = click.option("--keep-going", is_flag=True, help="Go on with the other files when one fails.")
max_rate = click.option(
    "--max-rate", metavar="SIZE", callback=rate, help="Limit the total speed, in bytes per second, such as 5MB."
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
    callback=store_options,
    help="A setting for the cloud store, such as region=eu-west-1. Repeatable.",
)
keep_paths = click.option(
    "--keep-paths", is_flag=True, help="Name each file by the whole path of its URL, not only the last part."
)
min_free = click.option(
    "--min-free",
    metavar="SIZE",
    callback=size_or_auto,
    help="Leave this much of the disk free.  [default: the smaller of 1GiB and 5%]",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one line of JSON per file on stdout.")
quiet = click.option("-q", "--quiet", is_flag=True, help="Print no progress and no summary.")
no_summary = click.option("-q", "--quiet", is_flag=True, help="Print no summary.")
verbose = click.option("-v", "--verbose", is_flag=True, help="Print each file and each retry.")


def manifest(help: str, *, required: bool = False) -> Callable[[F], F]:
    return click.option("-i", "--input", "manifest", metavar="FILE", required=required, shell_complete=files, help=help)


def connection(command: F) -> F:
    """Add the flags that say how to reach a server or a store."""
    for flag in (store_option, no_sign_request, engine, timeout, attempts, trusted_host, header):
        command = flag(command)
    return command


def selection(command: F) -> F:
    """Add the flags that choose files by name."""
    for name, text in (
        ("--exclude", "Skip files whose relative path matches. Repeatable; it overrides --include."),
        ("--include", "Only include files whose relative path matches, such as '*.json'. Repeatable."),
    ):
        command = click.option(name, metavar="PATTERN", multiple=True, callback=patterns, help=text)(command)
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


class Parts:
    """A command's flags, as the parts of a transfer take them. Making one checks them."""

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        from .._transfer.settings import Choice, Placement, SessionSettings, Steps  # --help does without them

        self.session = SessionSettings.pick(keywords)
        self.choice = Choice.pick(keywords)
        self.steps = Steps.pick(keywords)
        self.placement = Placement.pick(keywords)
