"""A picture of which rank holds which box."""

import html
import itertools
import math
import shutil
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TextIO

import numpy as np
import paddle

from ..errors import ArgumentError, ArgumentTypeError
from ..layout import Layout
from ..layout.parts import chunks_of
from ..runtime import convert, memory, tensors
from ..runtime.modes import eager_entry_point

_MAX_ROWS, _MAX_COLUMNS, _MAX_LISTED_RANKS = 8, 8, 6
# Mesh axes, each with an index along it.
_Position = dict[int, int]


class _Cell(NamedTuple):
    lines: list[str]
    hue: int | None = None


class _Picture(NamedTuple):
    title: str
    rows: list[list[_Cell]]
    notes: list[str]


@eager_entry_point
def visualize(
    tensor: Any,
    mesh: Any = None,
    placements: Any = None,
    *,
    dtype: Any = None,
    format: str | None = None,
    file: TextIO | None = None,
) -> None:
    """Draws which rank holds which box of a DistTensor: as HTML in a notebook, elsewhere as text.

    Given a shape or any tensor with a mesh and placements, it draws the layout that those would make, on
    a mesh of any size. `format` ("text" or "html") and `file` choose the output. It reads no data and
    does not communicate, so one rank may call it alone.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> dtx.visualize([4, 5], mesh, [dist.Shard(1)], dtype="float32")
    float32 [4, 5] as [Shard(1)] on mesh(x=2)
    +-------------+-------------+
    | rank 0      | rank 1      |
    | [0:4, 0:3]  | [0:4, 3:5]  |
    | 4 x 3, 48 B | 4 x 2, 32 B |
    +-------------+-------------+
    A rank holds 32 B to 48 B of the tensor's 80 B.
    """
    if format not in (None, "text", "html"):
        raise ArgumentError(f"the format is {format!r}. Pass 'text' or 'html', or leave it out.")
    layout, element_type = _subject(tensor, mesh, placements, dtype)
    if file is None and format != "text" and _in_notebook():
        bundle = {
            "text/html": _as_html(_picture(layout, element_type, _MAX_COLUMNS)),
            "text/plain": _fitted_text(layout, element_type),
        }
        sys.modules["IPython"].display.display(bundle, raw=True)
    elif format == "html":
        print(_as_html(_picture(layout, element_type, _MAX_COLUMNS)), file=file)
    else:
        print(_fitted_text(layout, element_type), file=file)


def _subject(tensor: Any, mesh: Any, placements: Any, dtype: Any) -> tuple[Layout, np.dtype | None]:
    shape, element_type = tensor, None
    mesh = None if mesh is None else convert.as_mesh(mesh)
    placements = None if placements is None else convert.as_placements(placements)
    if isinstance(tensor, paddle.Tensor):
        shape, element_type = tensor.shape, memory.dtype_of(tensor)
        if spec := tensors.spec_or_none(tensor):
            if spec.is_placeholder:
                raise ArgumentError(
                    "this rank is outside the tensor's mesh, and was never told its shape. "
                    "Call it on a rank of that mesh."
                )
            mesh = spec.layout.mesh if mesh is None else mesh
            placements = spec.layout.placements if placements is None else placements
    if mesh is None or placements is None:
        raise ArgumentTypeError(
            f"got {tensors.describe(tensor)}, which has no layout. Pass a DistTensor, or a mesh and "
            "placements as well."
        )
    layout = convert.layout_from(convert.as_shape(shape), mesh, placements)
    return layout, element_type if dtype is None else convert.as_dtype(dtype)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _picture(layout: Layout, dtype: np.dtype | None, max_columns: int) -> _Picture:
    """The last sharded dim runs across, unless it is a matrix's rows; the other sharded dims run down."""
    mesh = layout.mesh
    down = [dim for dim, axes in enumerate(layout.dim_axes) if axes]
    across = [down.pop()] if down and (down[-1] > 0 or len(layout.shape) == 1) else []
    rows = [
        [
            _Cell(["..."]) if row is None or column is None else _cell(layout, row | column, dtype)
            for column in _abridged(_positions(layout, across), max_columns)
        ]
        for row in _abridged(_positions(layout, down), _MAX_ROWS)
    ]
    axes = ", ".join(f"{name}={size}" for name, size in zip(mesh.names, mesh.shape, strict=True))
    title = f"{list(layout.shape)} as {list(layout.placements)} on mesh({axes})"
    return _Picture(title if dtype is None else f"{dtype.name} {title}", rows, _notes(layout, dtype))


def _positions(layout: Layout, dims: Sequence[int]) -> list[_Position]:
    """Where the pieces of these tensor dims lie on the mesh, in the tensor's order."""
    axes = [axis for dim in dims for axis in layout.dim_axes[dim]]
    indices = itertools.product(*(range(layout.mesh.shape[axis]) for axis in axes))
    return [dict(zip(axes, index, strict=True)) for index in indices]


def _abridged(positions: list[_Position], limit: int) -> Sequence[_Position | None]:
    """The last piece stays in view, since it is the one that an uneven split shortens."""
    return positions if len(positions) <= limit else [*positions[: limit - 2], None, positions[-1]]


def _cell(layout: Layout, position: _Position, dtype: np.dtype | None) -> _Cell:
    mesh = layout.mesh
    first = mesh.rank_at([position.get(axis, 0) for axis in range(len(mesh.shape))])
    holders = sorted(
        mesh.ranks_along(first, [axis for axis in range(len(mesh.shape)) if axis not in position])
    )
    box = layout.box(first)
    size, where = " x ".join(map(str, box.shape)) or "scalar", _name_indices(layout, first)
    if not box.size:
        return _Cell([_name_ranks(holders), where, f"{size}, empty"])
    size += "" if dtype is None else f", {_amount(box.size, dtype)}"
    # Steps of the golden angle keep neighbours' colours apart.
    return _Cell([_name_ranks(holders), where, size], (210 + holders[0] * 137) % 360)


def _name_indices(layout: Layout, rank: int) -> str:
    """As a box, with a "+" between the chunks of a dim that has a split factor."""
    boxes = [chunk.in_tensor for chunk in chunks_of(layout, rank)]
    boxes = [box for box in boxes if box.size] or boxes[:1]
    dims = []
    for dim in range(len(layout.shape)):
        runs = list(dict.fromkeys(f"{box.start[dim]}:{box.stop[dim]}" for box in boxes))
        dims.append("+".join(runs if len(runs) <= _MAX_LISTED_RANKS else [*runs[:2], "...", runs[-1]]))
    return f"[{', '.join(dims)}]"


def _name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"ranks {ranks[0]}-{ranks[-1]}"
    if len(ranks) > _MAX_LISTED_RANKS:
        return f"ranks {ranks[0]}, {ranks[1]}, ..., {ranks[-1]} ({len(ranks)})"
    return "ranks " + ", ".join(map(str, ranks))


def _notes(layout: Layout, dtype: np.dtype | None) -> list[str]:
    sizes = [layout.box(rank).size for rank in layout.mesh.ranks]
    spec = " to ".join(dict.fromkeys(_amount(size, dtype) for size in (min(sizes), max(sizes))))
    whole = _amount(math.prod(layout.shape), dtype)
    notes = [f"A rank holds {spec} of the tensor's {whole}{' elements' if dtype is None else ''}."]
    if 0 in sizes and max(sizes):
        notes.append(f"Ranks with an empty shard: {sizes.count(0)} of {len(sizes)}.")
    for axis, partial in layout.partials.items():
        along = layout.mesh.describe_axes([axis])
        notes.append(f"A box's value is the {partial.op} of what its ranks hold along {along}.")
    return notes


def _amount(elements: int, dtype: np.dtype | None) -> str:
    if dtype is None:
        return f"{elements:,}"
    count = elements * dtype.itemsize
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def _fitted_text(layout: Layout, dtype: np.dtype | None) -> str:
    for max_columns in range(_MAX_COLUMNS, 2, -1):
        picture = _picture(layout, dtype, max_columns)
        grid = _text_grid(picture.rows)
        if len(grid[0]) <= shutil.get_terminal_size((120, 24)).columns:
            break
    return "\n".join([picture.title, *grid, *picture.notes])


def _text_grid(rows: list[list[_Cell]]) -> list[str]:
    widths = [max(len(line) for cell in column for line in cell.lines) for column in zip(*rows, strict=True)]
    border = "+" + "+".join("-" * (width + 2) for width in widths) + "+"
    grid = [border]
    for row in rows:
        for texts in itertools.zip_longest(*(cell.lines for cell in row), fillvalue=""):
            grid.append("| " + " | ".join(map(str.ljust, texts, widths)) + " |")
        grid.append(border)
    return grid


def _as_html(picture: _Picture) -> str:
    def as_cell(cell: _Cell) -> str:
        colours = "" if cell.hue is None else f";background:hsl({cell.hue},65%,86%);color:#111"
        head, *rest = map(html.escape, cell.lines)
        content = "<br>".join([f"<b>{head}</b>", *rest])
        return f'<td style="border:1px solid #888;padding:6px 12px;text-align:center{colours}">{content}</td>'

    rows = "".join(f"<tr>{''.join(map(as_cell, row))}</tr>" for row in picture.rows)
    return (
        f'<div style="font-family:monospace"><p>{html.escape(picture.title)}</p>'
        f'<table style="border-collapse:collapse">{rows}</table>'
        f"<p>{'<br>'.join(map(html.escape, picture.notes))}</p></div>"
    )
