"""What static auto parallel writes: `{prefix}_dist{rank}` with .pdparams, .pdopt and .pdattr.

The keys are Paddle's internal names. An array of several ranks that has no attribute is skipped, unless it is a
scalar.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import CheckpointError, LayoutError
from ...layout import Box, Mesh
from ..contents import UNREAD_TENSOR, Checkpoint
from ..files import DataFile, FileError, blaming
from ..limits import brief, checked_shape
from ..paths import Place
from ..pickles.unpickling import unpickle
from ..tensors.base import StoredTensor
from ..tensors.pieces import PiecedTensor, Tiling
from .pdparams import open_pickle

RANK_FILE = re.compile(r"(.*)_dist([0-9]+)\.(pdparams|pdopt|pdattr)")


def static_prefixes(names: Sequence[str]) -> list[str]:
    return sorted({match[1] for name in names if (match := RANK_FILE.fullmatch(name))})


def open_static(folder: Place, prefix: str, names: Sequence[str]) -> Checkpoint:
    matches = [match for name in names if (match := RANK_FILE.fullmatch(name)) and match[1] == prefix]
    suffixes = sorted({match[3] for match in matches} - {"pdattr"} | {"pdparams"}, reverse=True)

    def path_of(rank: int, suffix: str) -> Place:
        return folder / f"{prefix}_dist{rank}.{suffix}"

    attributes: dict[str, tuple[Place, Any]] = {}
    held: dict[str, dict[int, StoredTensor]] = {}
    ranks = range(max(int(match[2]) for match in matches) + 1)
    for rank in ranks:
        table, _ = unpickle(DataFile(path := path_of(rank, "pdattr")))
        with blaming(path):
            if not isinstance(table, dict):
                raise CheckpointError("it is not a dict of distributed attributes")
        for key, attribute in table.items():
            attributes.setdefault(key, (path, attribute))
        for suffix in suffixes:
            for key, tensor in open_pickle(DataFile(path_of(rank, suffix))).items():
                held.setdefault(key, {})[rank] = tensor

    def local(key: str, rank: int) -> StoredTensor:
        if rank not in held[key]:
            fault = f"lacks its piece of {brief(key)}" if rank in ranks else "is missing"
            raise FileError(f"{path_of(rank, 'pdparams')} {fault}. Put the files of all ranks in one folder.")
        return held[key][rank]

    tensors, skipped = {}, {}
    for key, copies in held.items():
        first = next(iter(copies.values()))
        if key in attributes:
            path, attribute = attributes[key]
            with blaming(path, key):
                tensors[key] = _assemble(key, attribute, local)
        elif len(ranks) == 1 or not first.shape:
            tensors[key] = first
        else:
            skipped[key] = f"{UNREAD_TENSOR} in pieces without a distributed attribute"
    return Checkpoint(str(folder / prefix), "static auto parallel", tensors, skipped=skipped)


def _assemble(key: str, attribute: Any, local: Callable[[str, int], StoredTensor]) -> StoredTensor:
    """No global shape is stored: the pieces' real sizes give it, whatever rule split them."""
    mesh, mapping = _parse(attribute)
    axes = [axis for axis in mapping if axis >= 0]
    ranks = mesh.ranks_along(mesh.ranks[0], axes)
    pieces = [local(key, rank) for rank in ranks]
    if any(piece.ndim != len(mapping) or piece.dtype != pieces[0].dtype for piece in pieces):
        raise CheckpointError(f"the pieces differ in dtype, or do not fit the dims_mapping {mapping}")
    edges = []
    for dim, axis in enumerate(mapping):
        line = mesh.ranks_along(mesh.ranks[0], [axis] if axis >= 0 else [])
        edges.append(list(itertools.accumulate((local(key, rank).shape[dim] for rank in line), initial=0)))
    boxes = []
    for rank, piece in zip(ranks, pieces, strict=True):
        place = mesh.coordinates(rank)
        start = [edge[place[axis] if axis >= 0 else 0] for edge, axis in zip(edges, mapping, strict=True)]
        boxes.append(Box.at(start, piece.shape))
    shape = checked_shape([edge[-1] for edge in edges])
    return PiecedTensor(Tiling(shape, boxes), pieces[0].dtype, pieces.__getitem__)


def _parse(attribute: Any) -> tuple[Mesh, list[int]]:
    match attribute:
        case {"process_shape": shape, "process_group": [*ranks], "dims_mapping": [*mapping]} if all(
            type(number) is int for number in (*ranks, *mapping)
        ):
            try:
                mesh = Mesh.of(checked_shape(shape, "process_shape"), ranks)
            except LayoutError:
                raise CheckpointError(
                    f"the ranks {brief(ranks)} do not form a mesh of shape {shape}"
                ) from None
            axes = [axis for axis in mapping if axis != -1]
            if len(set(axes)) == len(axes) and all(0 <= axis < len(shape) for axis in axes):
                return mesh, mapping
    raise CheckpointError(f"the distributed attribute {brief(attribute)} is not valid")
