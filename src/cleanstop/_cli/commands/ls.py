"""``cleanstop ls``."""

from __future__ import annotations

from typing import Any

import click

from .. import flags
from ..sources import gather


@click.command(short_help="List the files of a prefix, a folder or a manifest.")
@flags.sources
@flags.manifest("List a manifest's sources; - is stdin.")
@click.option("--base-url", metavar="URL", help="Treat sources as relative to URL.")
@flags.selection
@flags.connection
@flags.as_json
@flags.no_summary
def ls(arguments: tuple[str, ...], manifest: str | None, as_json: bool, quiet: bool, **given: Any) -> int:
    """Print the size in bytes and the location of each file in each SOURCE, including subfolders.

    A SOURCE is a cloud prefix, a Hugging Face repo, a folder, a glob, a range or one file.
    The size is - where it is not known.
    """
    from ..flags import Parts
    from ..preview import show_contents

    if not arguments and manifest is None:
        raise click.UsageError("nothing to list: give a SOURCE, or a manifest with -i")
    with flags.usage_errors():
        settings = Parts(flags.keywords(given | {"keep_going": True}))  # so that names may clash
        sources, _ = gather(arguments, manifest, None, settings)
    return show_contents(sources, len(arguments), settings, as_json=as_json, quiet=quiet)
