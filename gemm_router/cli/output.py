"""How every command prints."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """With escapes for what a terminal would obey, and for a file name's stray bytes."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def print_text(text: str) -> None:
    """Print what may hold a plugin's or a file's words."""
    print(printable(text))


def print_json(value: object) -> None:
    """Print the only thing on standard output."""
    print(json.dumps(value, indent=2))


def print_table(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], folds: bool = True
) -> None:
    """Print cells as they are: a plugin's brackets are not markup.

    One that `folds` fits the terminal, which suits sentences and would cut numbers in two.
    """
    columns = [Column(header, overflow="fold", no_wrap=not i) for i, header in enumerate(headers)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    print_text(title)
    Console(width=None if folds else 1000).print(table)


@contextlib.contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[[int], object]]:
    """A bar on standard error, if that is a terminal. It gives the call that advances it."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task(title, total=total)
        yield lambda steps: progress.advance(bar, steps)
