"""Shell completion for values that may be a path or a URL, and so cannot be a ``click.Path``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


def files(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
    return click.Path().shell_complete(ctx, param, incomplete)


def folders(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
    return click.Path(file_okay=False).shell_complete(ctx, param, incomplete)
