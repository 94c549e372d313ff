"""What a run that was cut short leaves behind, in words."""

from __future__ import annotations

from .._core.units import format_size, plural
from .options import Options
from .report import Report


def what_was_kept(report: Report | None, options: Options, dest: str = "the destination") -> str:
    whole = [*report.done, *report.skipped] if report is not None else []
    if options.all_or_nothing and not (report is not None and report.done):
        return f"Nothing was kept, and {dest} is as it was."
    resumable = "Any partial files stay, for the same command to resume."
    if not whole and options.keep_partial:
        return f"No file was finished. {resumable}"
    if not whole:
        return "No file was finished, and nothing partial was kept."
    amount = format_size(sum(result.size or 0 for result in whole))
    amount += " at the source" if options.renames else ""
    kept = f"Kept {plural(len(whole), 'whole file')} ({amount}) in {dest}"
    return f"{kept}. {resumable}" if options.keep_partial else f"{kept}, and nothing partial."
