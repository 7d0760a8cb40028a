"""What the tools' reports share: numbers for people, and one picture for terminals, logs and notebooks."""

from __future__ import annotations

import io
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

_PAGE_WIDTH = 160
# ASCII, so that a report can be printed in any encoding.
_RULE_UNDER_HEAD = box.Box("    \n    \n -- \n    \n    \n -- \n    \n    \n", ascii=True)
_HTML = '<pre style="white-space:pre;overflow-x:auto;line-height:1.25;font-family:monospace">{code}</pre>'


def text(words: str, style: str = "") -> Text:
    """Never read as markup, and with control characters spelled out."""
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in words), style)


def lines(*parts: Text) -> Text:
    return Text("\n").join(part for part in parts if part)


def table(*headers: str, numbers: Iterable[str] = ()) -> Table:
    """The columns in `numbers` are aligned right. The others fold, and so lose nothing, where space is short."""
    made, right = Table(box=_RULE_UNDER_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)), set(numbers)
    for header in headers:
        is_number = header in right
        made.add_column(text(header), justify="right" if is_number else "left", no_wrap=is_number, overflow="fold")
    return made


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5 or unit == "TB":
            break
        nbytes /= 1000
    return f"{nbytes:.3g} {unit}" if nbytes < 999.5 else f"{nbytes:,.0f} {unit}"


def time_text(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{1 if seconds >= 0.01 else 2}f} ms"


def ranks_text(ranks: Iterable[int]) -> str:
    """`rank 3`, `ranks 0, 2`, `ranks 0-7` or `ranks 0, 8, ..., 504`."""
    held = sorted(ranks)
    if len(held) == 1:
        return f"rank {held[0]}"
    if len(held) > 2 and held[-1] - held[0] == len(held) - 1:
        return f"ranks {held[0]}-{held[-1]}"
    return "ranks " + ", ".join(map(str, held if len(held) <= 4 else [*held[:2], "...", held[-1]]))


def without_indices(name: str) -> str:
    """`layers.3.mlp` gives `layers.*.mlp`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def common_name(names: Iterable[str]) -> str:
    """For dotted names that differ only in indices: the name with `*` for those that do."""
    columns = zip(*(name.split(".") for name in names))
    return ".".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


class Picture:
    """Prints as plain text, and shows in colour through rich and in a notebook."""

    def _parts(self) -> Sequence[RenderableType]:
        raise NotImplementedError

    def __rich__(self) -> RenderableType:
        return Group(*self._parts())

    def _recorded(self, width: int) -> Console:
        console = Console(file=io.StringIO(), width=width, record=True, force_jupyter=False, legacy_windows=False)
        console.print(self)
        return console

    def __str__(self) -> str:
        is_terminal = sys.stdout is not None and sys.stdout.isatty()
        width = shutil.get_terminal_size((_PAGE_WIDTH, 0)).columns if is_terminal else _PAGE_WIDTH
        return "\n".join(line.rstrip() for line in self._recorded(width).export_text().splitlines())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._recorded(_PAGE_WIDTH).export_html(inline_styles=True, code_format=_HTML)


class Drawn(Picture):
    def __init__(self, draw: Callable[..., Sequence[RenderableType]], *args: Any) -> None:
        self._drawn = draw(*args)

    def _parts(self) -> Sequence[RenderableType]:
        return self._drawn
