"""``cleanstop upload``."""

from __future__ import annotations

import os
from typing import Any

import click

import cleanstop

from .. import flags, output
from ..results import Results
from ..running import run
from ..sections import Sectioned
from ..signals import Stopped


@click.command(cls=Sectioned, short_help="Send a file or a folder to a store, a URL or a path.")
@click.argument("path", shell_complete=flags.files)
@click.argument("url", shell_complete=flags.files)
@click.option(
    "--marker", metavar="NAME", help="After the last file, write a manifest with this name to mark the upload complete."
)
@click.option("--delete", is_flag=True, help="After uploading, delete the files at URL that are not in PATH.")
@flags.selection
@flags.jobs
@flags.connection
@flags.if_exists
@flags.keep_going
@click.option("--keep-partial", is_flag=True, help="Keep unfinished uploads to S3 or GCS, for the next run to resume.")
@flags.max_rate
@flags.min_free
@click.option("--dry-run", is_flag=True, help="Print each file and where it would go; send nothing.")
@flags.as_json
@flags.quiet
@flags.verbose
def upload(
    path: str,
    url: str,
    marker: str | None,
    delete: bool,
    dry_run: bool,
    as_json: bool,
    quiet: bool,
    verbose: bool,
    **given: Any,
) -> int:
    """Send the file PATH, or the contents of the folder PATH, to URL.

    URL is a cloud URL (s3://, gs://, az://), a URL for an HTTP PUT, or a local path. Ctrl-C leaves no partial
    object; run the same command again to send what is missing.
    """
    from ..._core.redact import redact
    from ..._core.units import plural
    from ..._datasets.upload import Upload

    flags.set_verbosity(quiet, verbose)
    if not (path and url):
        raise click.UsageError("PATH and URL cannot be empty")
    with flags.usage_errors():
        work = Upload(path, url, marker, flags.keywords(given) | {"progress": not quiet}, delete=delete)
        if delete and not dry_run:
            work.check_delete()
        if dry_run:
            from ..preview import preview_upload

            status = preview_upload(work, redact(url), as_json=as_json, quiet=quiet)
            for extra in run(work.would_delete) if delete and not status else ():
                click.echo(output.deletion(extra, as_json=as_json))
            return status
    results, shown = Results(work.placement, None, as_json=as_json, verbose=verbose, verb="Sent"), redact(url)
    try:
        ok = run(lambda: results.follow(work.sending))
    except Stopped as stop:
        output.say(f"{stop}. {results.kept(shown)}")
        return stop.status
    except (cleanstop.IngestError, output.OutputError) as error:
        results.explain_stop(error, shown, several=os.path.isdir(path), quiet=quiet)
        return 1
    finally:
        if work.deleted and not quiet:
            output.say(f"Deleted {plural(len(work.deleted), 'file')} from {shown}.")
    if not quiet:
        output.say(results.summary(shown) + ("" if ok or marker is None else f" {marker} was not written."))
    return 0 if ok else 1
