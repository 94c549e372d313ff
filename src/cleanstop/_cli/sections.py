"""Help that lists a command's options under headings."""

from __future__ import annotations

import click

# The commands share most flags, so they share these too. A flag that is not named here comes under "Options".
_SECTIONS = {
    "Sources": "--input --base-url --checksum --include --exclude --allow-placeholders",
    "Destination": "--output --output-document --keep-paths --server-names --if-exists --delete --all-or-nothing",
    "Markers and manifests": "--marker --write-manifest",
    "Unpacking": "--decompress --extract --compress --name-encoding --decoder-memory",
    "Failures": "--keep-going --keep-partial --attempts --timeout",
    "Access": "--header --trusted-host --no-sign-request --store-option",
    "Speed": "--jobs --segments --max-rate --engine",
    "Disk and cache": "--max-bytes --quota --min-free --cache --cache-max-size",
    "Clusters": "--rank --world-size --ray",
    "Output": "--dry-run --json --quiet --verbose --help",
}


class Sectioned(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option) and not each.hidden]
        rows = {max(option.opts, key=len): option.get_help_record(ctx) for option in options}
        sections = {title: [rows.pop(flag, None) for flag in flags.split()] for title, flags in _SECTIONS.items()}
        sections["Options"] = list(rows.values())
        for title, section in sections.items():
            if any(section):
                with formatter.section(title):
                    formatter.write_dl([row for row in section if row], col_max=26)
