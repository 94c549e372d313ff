"""``cleanstop fetch``."""

from __future__ import annotations

import os
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import click

import cleanstop

from . import options, output
from .results import Results
from .running import run
from .signals import Stopped
from .sources import count_files, gather


@click.command(short_help="Fetch URLs, files and folders into a folder.")
@click.argument("arguments", metavar="[SOURCE]...", nargs=-1)
@click.option("-i", "--input", "manifest", metavar="FILE", help="Read sources from a manifest; - is stdin.")
@click.option("-o", "--output", "dest", metavar="DIR", default=".", help="Where the files go.  [default: .]")
@click.option("--base-url", metavar="URL", help="Resolve relative sources against URL, and keep paths below it.")
@click.option(
    "-j", "--jobs", "concurrency", metavar="N", type=int, callback=options.count, help="Files at once.  [default: 16]"
)
@click.option(
    "-H",
    "--header",
    "headers",
    metavar="'NAME: VALUE'",
    multiple=True,
    callback=options.headers,
    help="Send this header to each source's own origin. Repeatable.",
)
@click.option("--checksum", metavar="ALGO:HEX", help="What the one source must hash to.")
@click.option("--attempts", metavar="N", type=int, callback=options.count, help="Tries for each file.  [default: 5]")
@click.option(
    "--timeout", metavar="SECONDS", type=float, callback=options.seconds, help="Limit for one file, retries included."
)
@click.option(
    "--if-exists",
    type=click.Choice(["update", "skip", "overwrite", "error"]),
    help="What to do when a file is there already.  [default: update]",
)
@click.option("--keep-going", is_flag=True, help="Fetch the other files when one fails.")
@click.option("--keep-partial", is_flag=True, help="Keep unfinished files, for the next run to resume.")
@click.option("--all-or-nothing", is_flag=True, help="Let DIR appear only when every file is in.")
@click.option("--decompress", is_flag=True, help="Decompress .gz, .bz2, .xz and the like, and drop the suffix.")
@click.option("--extract", is_flag=True, help="Unpack each tar and zip into a folder of its name.")
@click.option("--quota", metavar="SIZE", callback=options.size, help="Write at most this much, such as 10GB.")
@click.option(
    "--min-free",
    metavar="SIZE",
    callback=options.size_or_auto,
    help="Leave this much of the disk free.  [default: the smaller of 1GiB and 5%]",
)
@click.option(
    "--max-rate", metavar="SIZE", callback=options.rate, help="Bytes a second for the whole run, such as 5MB."
)
@click.option(
    "--segments", metavar="N", callback=options.count_or_auto, help="Connections for a large file.  [default: auto]"
)
@click.option("--write-manifest", metavar="FILE", help="Record each file's URL, path, size and SHA-256, for -i.")
@click.option("--dry-run", is_flag=True, help="Print each name and source; fetch and write nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON line a file on stdout.")
@click.option("-q", "--quiet", is_flag=True, help="No progress bar and no summary.")
@click.option("-v", "--verbose", is_flag=True, help="Print each file and each retry.")
def fetch(
    arguments: tuple[str, ...],
    manifest: str | None,
    dest: str,
    checksum: str | None,
    attempts: int | None,
    timeout: float | None,
    keep_going: bool,
    write_manifest: str | None,
    dry_run: bool,
    as_json: bool,
    quiet: bool,
    verbose: bool,
    **keywords: Any,  # the options that are named after a keyword of ingest
) -> int:
    """Fetch each SOURCE (a URL, a file or a folder) into a folder.

    A file gets its name only when it is whole. Ctrl-C keeps the whole files and removes the rest; run the same
    command again to fetch what is missing.
    """
    from .._ingest.options import Options
    from . import preview, recording

    if quiet and verbose:
        raise click.UsageError("give --quiet or --verbose, not both")
    if keywords["keep_partial"] and keywords["all_or_nothing"]:
        raise click.UsageError("give --keep-partial or --all-or-nothing, not both")
    if write_manifest is not None:
        recording.check_target(write_manifest, dest)
    if verbose:
        output.show_log()
    with options.usage_errors():
        sources, marks = gather(arguments, manifest, checksum, keywords["base_url"])
    for mark, flag in (("decompressed", "decompress"), ("extracted", "extract")):
        if mark in marks and not (keywords[flag] or quiet):
            output.say(f"note: when the manifest was written, files were {mark}; give --{flag} to do that again.")
    keywords["errors"] = "continue" if keep_going else "raise"
    if limits := _given({"attempts": attempts, "timeout": timeout}):
        keywords["retry"] = cleanstop.retrying(**limits)
    expected = count_files(sources)
    keywords = _given(keywords)
    with options.usage_errors():
        settings = Options(**keywords)
    if dry_run:
        return preview.preview(sources, dest, settings, as_json=as_json, quiet=quiet)
    results = Results(settings, as_json=as_json, verbose=verbose)
    ingesting = cleanstop.ingesting  # loaded before the loop starts, while a signal can still end things at once

    async def transfer() -> bool:
        async with AsyncExitStack() as stack:
            stack.callback(results.show_rest)
            with options.usage_errors():
                files = await stack.enter_async_context(
                    ingesting(sources, dest, progress=output.wants_bar(quiet), **keywords)
                )
            results.report = files.report
            async for result in files:
                results.show(result)
        return files.report.ok

    async def record() -> None:
        assert write_manifest is not None and results.report is not None
        await recording.record(write_manifest, results.report, keywords, quiet=quiet)

    unwritten = "" if write_manifest is None else f" {write_manifest} was not written."

    try:
        ok = run(transfer)
    except Stopped as stop:
        output.say(f"{stop}. {results.kept(dest)}{unwritten}")
        return stop.status
    except (cleanstop.IngestError, output.OutputError) as error:
        if not (isinstance(error, cleanstop.IngestError) and error.report.failed):
            output.complain(error)
        elif expected != 1 and not quiet:
            output.say("Stopped at the first failure; --keep-going fetches the other files.")
        if not quiet:
            output.say(results.kept(dest) + unwritten)
        return 1
    except OSError as error:
        if isinstance(error, FileExistsError) and settings.all_or_nothing:
            output.say(f"error: {dest} is not empty. Choose another with -o, or replace it with --if-exists overwrite.")
            return 1
        if not (error.filename and Path(os.path.abspath(dest)).is_relative_to(os.path.abspath(error.filename))):
            raise
        output.say(f"error: cannot write into {dest}: {error.strerror}. Choose another folder with -o.")
        return 1
    if not quiet:
        output.say(results.summary(dest) + ("" if ok else unwritten))
    if ok and write_manifest is not None:
        try:
            run(record)
        except (cleanstop.CleanstopError, OSError) as error:
            output.say(f"error: the files are in, but {write_manifest} was not written: {output.explain(error)}")
            return 1
    return 0 if ok else 1


def _given(values: dict[str, Any]) -> dict[str, Any]:
    """Without the flags that were left out, so that the library's defaults hold."""
    return {name: value for name, value in values.items() if value is not None}
