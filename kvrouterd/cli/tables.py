"""The plain tables that commands print."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvrouterd.serving.logs import printable


def new_console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 160)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[Table | Text]:
    """With a blank line after it. Nothing if there are no rows."""
    made = Table(box=None, pad_edge=False)
    for title in header:
        made.add_column(title.upper(), overflow="fold")
    for row in rows:
        made.add_row(*(Text(printable(str(cell))[:200]) for cell in row))
    return [made, Text()] if made.row_count else []
