"""`graphcomp cache list` and `graphcomp cache clear`."""

import time
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from graphcomp._cache.store import store_at
from graphcomp._cli import common
from graphcomp._errors import file_errors

app = typer.Typer(help="Look at the compile cache, or empty it.", no_args_is_help=True)

Folder = Annotated[
    Path | None, typer.Option("--cache-dir", help="Default: GRAPHCOMP_CACHE_DIR, or else ~/.cache/graphcomp.")
]


@app.command("list")
def list_entries(folder: Folder = None) -> None:
    """Show what the cache holds, the most recently used first."""
    store = store_at(folder)
    entries = store.listing()
    table = common.table(["What", "Entries", "Size", "Last used"], [])
    for label in dict.fromkeys(entry.label for entry in entries):
        alike = [entry for entry in entries if entry.label == label]
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(alike[0].used))
        table.add_row(label, str(len(alike)), decimal(sum(entry.size for entry in alike)), used)
    if entries:
        common.results.print(table)
    total = decimal(sum(entry.size for entry in entries))
    common.results.print(f"{len(entries)} entries, {total}, in {store.folder}", soft_wrap=True)


@app.command()
def clear(folder: Folder = None) -> None:
    """Delete every entry. Other files in the folder stay."""
    store = store_at(folder)
    count = len(store.listing())
    with file_errors(f"clear {store.folder}"):
        store.clear()
    common.results.print(f"Deleted {count} entries from {store.folder}", soft_wrap=True)
