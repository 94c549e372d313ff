"""``cleanstop fetch``."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import Any

import click

import cleanstop

from ..._core.units import plural
from ..._disk.target import cloud_url
from .. import flags, output
from ..results import Results
from ..running import run
from ..sections import Sectioned
from ..signals import Stopped
from ..sources import count_files, first_file, gather, may_be_source, named_file, warn_if_file_like

_USUAL_CACHE = "<default>"


def _folder_or_prefix(context: click.Context, parameter: click.Parameter, value: str) -> Any:
    return cloud_url(value) or flags.path(context, parameter, value)


@click.command(cls=Sectioned, short_help="Fetch URLs, files and folders into a folder.")
@flags.sources
@flags.manifest("Read sources from a manifest: a list of URLs, SHA256SUMS, CSV or JSON lines. - is stdin.")
@click.option(
    "-o",
    "--output",
    "dest",
    metavar="DIR",
    default=".",
    callback=_folder_or_prefix,
    shell_complete=flags.folders,
    help="Where the files go: a folder, or a cloud prefix.  [default: .]",
)
@click.option(
    "-O",
    "--output-document",
    "name",
    metavar="NAME",
    callback=flags.file_name,
    shell_complete=flags.files,
    help="Save a single source under this name. - is stdout.",
)
@click.option("--base-url", metavar="URL", help="Treat sources as relative to URL, and keep their subfolders.")
@click.option(
    "--marker", metavar="NAME", help="Fetch and verify the files listed in SOURCE/NAME, as written by upload --marker."
)
@flags.selection
@flags.keep_paths
@click.option(
    "-J",
    "--server-names",
    is_flag=True,
    help="Name each file as its server does: by Content-Disposition or a redirect.",
)
@click.option(
    "--delete",
    is_flag=True,
    help="Afterwards, delete the unchanged files that these sources gave and no longer have.",
)
@flags.jobs
@click.option("--checksum", metavar="ALGO:HEX", help="The expected checksum of a single source, such as sha256:9f86...")
@flags.connection
@flags.if_exists
@flags.keep_going
@click.option("--keep-partial", is_flag=True, help="Keep unfinished files, for the next run to resume.")
@click.option("--all-or-nothing", is_flag=True, help="Create DIR only once every file has been fetched.")
@click.option("--decompress", is_flag=True, help="Decompress .gz, .bz2, .xz and the like, and drop the suffix.")
@click.option(
    "--compress",
    type=click.Choice(["gzip", "zstd", "xz", "bz2", "brotli", "snappy"]),
    metavar="CODEC",
    help="Compress each file with gzip, zstd, xz, bz2, brotli or snappy, and add the suffix.",
)
@click.option("--extract", is_flag=True, help="Unpack each tar and zip into a folder named after it.")
@click.option(
    "--name-encoding", metavar="NAME", help="The encoding of the names in a zip that does not say.  [default: cp437]"
)
@click.option(
    "--allow-placeholders", is_flag=True, help="Accept a web page or Git LFS pointer sent instead of the file."
)
@click.option(
    "--decoder-memory",
    metavar="SIZE",
    callback=flags.size,
    help="The most memory that decompressing one file may take.  [default: 256MiB]",
)
@click.option(
    "--cache",
    metavar="[DIR]",
    is_flag=False,
    flag_value=_USUAL_CACHE,
    shell_complete=flags.folders,
    help="Reuse downloads from a cache.  [default DIR: $CLEANSTOP_CACHE, or the user's cache folder]",
)
@click.option("--cache-max-size", metavar="SIZE", callback=flags.size, help="Keep the cache within this size.")
@click.option(
    "--max-bytes", metavar="SIZE", callback=flags.size, help="Refuse a file that is larger, packed or unpacked."
)
@click.option("--quota", metavar="SIZE", callback=flags.size, help="Write at most this much, such as 10GB.")
@flags.min_free
@flags.max_rate
@click.option(
    "--segments",
    metavar="N",
    callback=flags.count_or_auto,
    help="How many connections to use for a large file.  [default: auto]",
)
@click.option(
    "--write-manifest",
    metavar="FILE",
    callback=flags.path,
    shell_complete=flags.files,
    help="Record each file's URL, path, size and SHA-256. Pass it to -i to repeat the fetch.",
)
@click.option(
    "--rank", metavar="R", type=click.IntRange(0), help="Fetch only this process's part of the files. R counts from 0."
)
@click.option(
    "--world-size",
    metavar="W",
    type=int,
    callback=flags.count,
    help="How many processes split the files, each with its own --rank.",
)
@click.option("--ray", metavar="ADDRESS", help="Fetch on this Ray cluster (or auto). Its nodes must share DIR.")
@click.option(
    "--dry-run",
    is_flag=True,
    help="Print each file's path and source, without fetching it. With --delete, also what is skipped and deleted.",
)
@flags.as_json
@flags.quiet
@flags.verbose
def fetch(
    arguments: tuple[str, ...],
    manifest: str | None,
    dest: str,
    name: str | None,
    marker: str | None,
    checksum: str | None,
    ray: str | None,
    write_manifest: str | None,
    dry_run: bool,
    as_json: bool,
    quiet: bool,
    verbose: bool,
    **keywords: Any,  # the options that become keywords of ingest
) -> int:
    """Fetch each SOURCE (a URL, a file, a folder or a quoted glob) into a folder.

    A file gets its name only when it is whole. Ctrl-C keeps the whole files and removes the rest; run the same
    command again to fetch what is missing.

    \b
    Examples:
      cleanstop fetch https://example.com/train.csv -o data
      cleanstop fetch -i SHA256SUMS --base-url https://example.com/v2/ -o data
    """
    from ..._datasets.ending import check_manifest_path
    from ..._datasets.ingestion import Marked, ingestion, is_bucket, single_file
    from ..._transfer.session import with_session
    from ..flags import Parts

    flags.set_verbosity(quiet, verbose)
    keywords["cache"] = _cache(keywords["cache"], keywords.pop("cache_max_size"), keywords["base_url"])
    keywords = flags.keywords(keywords)
    _check_together(keywords, ray=ray is not None, recorded=write_manifest is not None)
    if is_bucket(dest) and (name or ray or write_manifest):
        raise click.UsageError("-O, --ray and --write-manifest need a local folder for -o")
    if write_manifest is not None:
        keywords["write_manifest"] = write_manifest
    with flags.usage_errors():
        if write_manifest is not None:
            check_manifest_path(write_manifest, dest)
        settings = Parts(keywords)
        sources, marks = gather(arguments, manifest, checksum, settings)
        if is_bucket(dest):
            ingestion((), dest, None, keywords, keeps_all=False)  # it refuses the options that need a disk
        if marker is not None:
            if manifest or name or checksum:
                raise click.UsageError("--marker takes one SOURCE, and none of -i, -O and --checksum")
            marked = Marked(list(arguments), marker, settings.choice, settings.placement)
            sources = run(partial(with_session, settings.session, marked.sources)) if dry_run else [marked.prefix]
    for mark, flag in (("decompressed", "decompress"), ("extracted", "extract"), ("compressed", "compress")):
        if mark in marks and not (keywords.get(flag) or quiet):
            output.say(f"note: when the manifest was written, files were {mark}; give --{flag} to do that again.")
    path, streams = (None, False) if name is None else named_file(name, dest, sources)
    if path is None and not is_bucket(dest):
        warn_if_file_like(dest, sources)
    if keywords.get("delete") and not (manifest or marker) and count_files(sources) == 1:
        raise click.UsageError("--delete mirrors a folder, a prefix, a glob or a list, and this is one file")
    if dry_run:
        from ..preview import preview

        return preview(sources, dest, path, settings, distinct=not arguments, as_json=as_json, quiet=quiet)
    if path is not None and streams:
        from ..piping import pipe

        return pipe(sources, path, keywords, quiet=quiet)
    results = Results(settings.placement, settings.steps, as_json=as_json, verbose=verbose)
    shown = keywords | {"progress": not quiet}
    # These are loaded before the loop starts, while a signal can still end things at once.
    start: Callable[[], AbstractAsyncContextManager[cleanstop.Run]]
    if path is not None:
        dest = os.path.dirname(path) or "."
        start = partial(single_file, first_file(sources), path, shown)
    elif ray is None:
        start = partial(ingestion, sources, dest, marker, shown, keeps_all=False)
    else:
        # Ray would answer SIGTERM with a stack trace.
        os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
        from ...integrations._ray.work import spreading

        start = partial(spreading, sources, dest, marker, shown, ray, None)

    unwritten = "" if write_manifest is None else f" {write_manifest} was not written."

    try:
        ok = run(lambda: results.follow(start))
    except Stopped as stop:
        output.say(f"{stop}. {results.kept(dest)}{unwritten}")
        return stop.status
    except (cleanstop.IngestError, output.OutputError) as error:
        results.explain_stop(error, dest, several=count_files(sources) != 1, quiet=quiet, more=unwritten)
        return 1
    except OSError as error:
        if isinstance(error, FileExistsError) and settings.placement.all_or_nothing:
            output.say(f"error: {dest} is not empty. Choose another with -o, or replace it with --if-exists overwrite.")
            return 1
        if not (error.filename and Path(os.path.abspath(dest)).is_relative_to(os.path.abspath(error.filename))):
            raise
        way_out = "To replace that file, use -O; or choose" if os.path.isfile(dest) else "Choose"
        output.say(f"error: cannot write into {dest}: {error.strerror}. {way_out} another folder with -o.")
        return 1
    finally:
        if results.report and results.report.deleted and not quiet:
            output.say(f"Deleted {plural(len(results.report.deleted), 'file')} from {dest}.")
    if not quiet:
        output.say(results.summary(dest) + ("" if ok else unwritten))
    return 0 if ok else 1


def _cache(folder: str | None, max_size: str | None, base_url: str | None) -> cleanstop.Cache | None:
    if folder is None:
        if max_size is not None:
            raise click.UsageError("--cache-max-size needs --cache")
        return None
    if folder != _USUAL_CACHE and may_be_source(folder, base_url):
        raise click.UsageError(
            f"--cache takes a local folder that is empty or a cache, and {folder} may be a source. "
            "For the usual cache, put --cache after the sources; for a new one, create its folder first"
        )
    try:
        return cleanstop.Cache(None if folder == _USUAL_CACHE else folder, max_size=max_size)
    except ValueError:
        raise click.UsageError("--cache takes a local folder. For the usual one, put it after the sources") from None


def _check_together(keywords: dict[str, Any], *, ray: bool, recorded: bool) -> None:
    whole, shares = keywords["all_or_nothing"], keywords.get("world_size", 1)
    for clash, advice in (
        (whole and keywords["keep_partial"], "give --keep-partial or --all-or-nothing, not both"),
        (("rank" in keywords) != ("world_size" in keywords), "give --rank and --world-size together"),
        (keywords.get("rank", 0) >= shares, "--rank counts from 0, so it must be less than --world-size"),
        (whole and shares > 1, "give --world-size or --all-or-nothing, not both: a rank has only its share"),
        (recorded and shares > 1, "give --world-size or --write-manifest, not both: a rank has only its share"),
        (keywords["delete"] and shares > 1, "give --world-size or --delete, not both: a rank has only its share"),
        (keywords["delete"] and whole, "give --all-or-nothing or --delete, not both: the first makes DIR anew"),
        ("compress" in keywords and keywords["extract"], "give --compress or --extract, not both"),
        (ray and shares > 1, "give --ray or --world-size, not both: each splits the files its own way"),
        (ray and whole, "give --ray or --all-or-nothing, not both"),
    ):
        if clash:
            raise click.UsageError(advice)
