"""Tables for the commands. Names come from users' code and other machines, so they are never markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def text(value: object, style: str = "") -> Text:
    return Text("".join(it if it.isprintable() or it == "\n" else "?" for it in str(value)), style)


def table(
    console: Console,
    title: str,
    columns: Sequence[str],
    rows: Sequence[Sequence[object]],
    if_empty: str = "None.",
) -> None:
    """A column whose name starts with ``#`` holds numbers."""
    console.print(text(f"\n{title}", "bold"))
    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    for name in columns:
        shown.add_column(
            text(name.lstrip("#")), justify="right" if name[0] == "#" else "left", overflow="fold"
        )
    for row in rows:
        shown.add_row(*map(text, row))
    console.print(shown if rows else text(if_empty))
