"""Output for people. What users named is never read as markup or as terminal codes."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn


def plain(value: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def say(line: str = "") -> None:
    typer.echo(plain(line))


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of numbers go to the right. A long cell wraps in a terminal, and is never cut."""
    from rich.console import Console
    from rich.table import Column, Table

    listed = list(rows)
    columns = []
    for index, heading in enumerate(headings):
        is_numbers = all(isinstance(row[index], int | float) for row in listed)
        columns.append(Column(heading, justify="right" if is_numbers else "left", overflow="fold"))
    table = Table(*columns, box=None, pad_edge=False)
    for row in listed:
        table.add_row(*(f"{cell:,.2f}" if isinstance(cell, float) else plain(cell) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000
    console.print(table)


def progress_bar(*columns: "ProgressColumn") -> "Progress":
    """On stderr, if that is a terminal. It is erased at the end."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    return Progress(
        BarColumn(),
        *columns,
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


def shape_text(shape: Iterable[object] | None) -> str:
    if shape is None:
        return "any"
    return f"[{', '.join('?' if length is None else str(length) for length in shape)}]"


def size_text(nbytes: int) -> str:
    from rich.filesize import decimal

    return decimal(nbytes)
