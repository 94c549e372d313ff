"""``cleanstop merge-index``."""

from __future__ import annotations

from typing import Any

import click

from ..._core.redact import redact
from ..._core.units import plural
from .. import flags, output
from ..running import run


@click.command("merge-index", short_help="Join the indexes of an MDS dataset's partitions.")
@click.argument("root", metavar="ROOT", shell_complete=flags.folders)
@click.argument("indexes", metavar="[INDEX]...", nargs=-1, shell_complete=flags.files)
@flags.no_sign_request
@flags.store_option
@flags.no_summary
def merge_index(root: str, indexes: tuple[str, ...], quiet: bool, **store_flags: Any) -> int:
    """Write ROOT/index.json from every index.json beneath ROOT, a folder or a cloud prefix, in natural order.

    If any INDEX is given, only those are merged, in that order. Shards are not touched.
    """
    from ...mds import merge_index as merge

    store = flags.keywords(store_flags).get("store_options")
    with flags.usage_errors():
        merged = run(lambda: merge(indexes, root, store_options=store) if indexes else merge(root, store_options=store))
    if not quiet:
        output.say(f"Merged {plural(len(merged['shards']), 'shard')} into the index.json of {redact(root)}.")
    return 0
