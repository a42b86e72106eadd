"""How a model's tensors correspond to those of a stored model: stated once, and used in both directions."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError, CheckpointError, kind_of
from .contents import Checkpoint
from .limits import brief
from .tensors.base import StoredTensor
from .tensors.pieces import concat
from .tensors.scaled import ScaledTensor

_MODEL, _STORED = 0, 1


@dataclasses.dataclass(frozen=True)
class WeightRule:
    """The model's tensor `model` is the stored tensor `stored`. Each `*` stands for the same text in both.

    With `transpose`, the stored one has its last two dims swapped. Either side may list several tensors, which
    the other has joined along `axis` of the model's: in the proportions `sizes`, and taking turns if there
    are `groups`. `shapes` gives the model's shape and the stored one, where they differ. `tied` names the
    stored tensor that stands for this one when the two are the same.

    With `tied`, a load takes that tensor if this one is not stored, and an export leaves this one out if the two
    are one. A stored copy of a head needs `ignore=` for a model that has none.

    >>> rule = dtx.checkpoint.WeightRule("qkv", ["q", "k", "v"], transpose=True, axis=1, sizes=[2, 1, 1])
    >>> dtx.checkpoint.export({"qkv": np.ones((8, 16))}, "hub", mapping=dtx.checkpoint.WeightMap(rule))
    >>> dtx.checkpoint.open("hub")["k"].shape
    (4, 8)
    """

    model: str | Sequence[str]
    stored: str | Sequence[str]
    _: dataclasses.KW_ONLY
    transpose: bool = False
    axis: int = -1
    sizes: Sequence[int] | None = None
    groups: int = 1
    shapes: tuple[Sequence[int], Sequence[int]] | None = None
    tied: str | None = None

    def __post_init__(self) -> None:
        names = [*self.names[_MODEL], *self.names[_STORED]]
        if not all(self.names) or not all(isinstance(name, str) for name in names):
            raise ArgumentTypeError(f"{self} needs a name, or a list of names, on each side.")
        counts = sorted(map(len, self.names))
        numbers = [*(self.sizes or ()), self.groups]
        for fault, remedy in [
            (len({name.count("*") for name in names}) > 1, "Give every name as many stars as the others."),
            (counts[0] > 1, "List several names on one side only."),
            (self.sizes is not None and len(self.sizes) != counts[1], "Give one size for each listed name."),
            (not all(type(each) is int and each > 0 for each in numbers), "Use positive sizes and groups."),
            (
                self.shapes is not None and (counts[1] > 1 or len(self.shapes) != 2),
                "Give two shapes, or lists.",
            ),
            (self.tied is not None and counts[1] > 1, "Tie a single tensor."),
        ]:
            if fault:
                raise ArgumentError(f"the rule for {self.model!r} cannot be applied both ways. {remedy}")

    @functools.cached_property
    def names(self) -> list[list[Any]]:
        return [
            list(side) if isinstance(side, list | tuple) else [side] for side in (self.model, self.stored)
        ]

    def convert(self, parts: list[StoredTensor], to: int) -> list[StoredTensor]:
        """The tensors of the side `to`, from those of the other."""
        if to == _MODEL and self.transpose:
            parts = list(map(_transposed, parts))
        if len(parts) > 1:
            parts = [self._joined(parts)]
        elif len(self.names[to]) > 1:
            parts = self._split(parts[0], len(self.names[to]))
        elif self.shapes is not None:
            shape = list(self.shapes[to])
            if to == _STORED and self.transpose:
                shape[-2:] = shape[-2:][::-1]
            # A shape that the way back would not restore is a mistake in the rule.
            held = parts[0] if to == _STORED or not self.transpose else _transposed(parts[0])
            if held.reshape(self.shapes[1 - to]).shape != held.shape:
                raise ArgumentError(f"its shape is {list(held.shape)}, not {list(self.shapes[1 - to])}.")
            parts = [parts[0].reshape(shape)]
        return list(map(_transposed, parts)) if to == _STORED and self.transpose else parts

    def _grouped(self, tensor: StoredTensor) -> tuple[StoredTensor, int]:
        """With the axis cut into groups, and the dim that runs within one."""
        if not -tensor.ndim <= self.axis < tensor.ndim or tensor.shape[self.axis] % self.groups:
            raise ArgumentError(
                f"{list(tensor.shape)} has no axis {self.axis} of {self.groups} equal groups."
            )
        dim, shape = self.axis % tensor.ndim, tensor.shape
        if self.groups == 1:
            return tensor, dim
        return tensor.reshape(
            *shape[:dim], self.groups, shape[dim] // self.groups, *shape[dim + 1 :]
        ), dim + 1

    def _ungrouped(self, tensor: StoredTensor, dim: int) -> StoredTensor:
        return (
            tensor
            if self.groups == 1
            else tensor.reshape(*tensor.shape[: dim - 1], -1, *tensor.shape[dim + 1 :])
        )

    def _lengths(self, total: int, count: int) -> list[int]:
        sizes = self.sizes or [1] * count
        if any(total * size % sum(sizes) for size in sizes):
            raise ArgumentError(f"a length of {total} does not split as {list(sizes)}. Correct sizes=.")
        return [total * size // sum(sizes) for size in sizes]

    def _joined(self, parts: list[StoredTensor]) -> StoredTensor:
        grouped, dim = [self._grouped(part)[0] for part in parts], self._grouped(parts[0])[1]
        joined, lengths = concat(grouped, dim), [part.shape[dim] for part in grouped]
        if lengths != self._lengths(joined.shape[dim], len(parts)):
            raise ArgumentError(f"the way back would cut elsewhere. Pass sizes={lengths}.")
        return self._ungrouped(joined, dim)

    def _split(self, tensor: StoredTensor, count: int) -> list[StoredTensor]:
        grouped, dim = self._grouped(tensor)
        edges = itertools.accumulate(self._lengths(grouped.shape[dim], count), initial=0)
        cuts = ((*[slice(None)] * dim, slice(*edge)) for edge in itertools.pairwise(edges))
        return [self._ungrouped(grouped[cut], dim) for cut in cuts]


def _transposed(tensor: StoredTensor) -> StoredTensor:
    """A vector stays as it is, so that one rule serves a layer's weight and its bias."""
    dims = list(range(tensor.ndim))
    return tensor.transpose(dims[:-2] + dims[-2:][::-1]) if dims else tensor


class WeightMap:
    """Rules for `mapping=` of `load` and `export`. The first that fits a name applies; other names stay.

    A pair `(model, stored)` is short for a rule that only renames.

    A rule that could not be undone raises, in either direction. `to_model` and `to_stored` give the lazy views.

    >>> linear = dtx.checkpoint.WeightRule("*_proj.weight", "model.*_proj.weight", transpose=True)
    >>> mapping = dtx.checkpoint.WeightMap(linear, ("*", "model.*"))
    >>> dtx.checkpoint.export({"up_proj.weight": np.ones((2, 3))}, "hub", mapping=mapping)
    >>> dict(dtx.checkpoint.open("hub"))
    {'model.up_proj.weight': StoredTensor(shape=[3, 2], dtype=float64)}
    >>> dict(mapping.to_model(dtx.checkpoint.open("hub")))
    {'up_proj.weight': StoredTensor(shape=[2, 3], dtype=float64)}
    """

    def __init__(self, *rules: WeightRule | tuple[Any, Any]) -> None:
        if not all(
            isinstance(rule, WeightRule) or (isinstance(rule, tuple) and len(rule) == 2) for rule in rules
        ):
            raise ArgumentTypeError("WeightMap takes WeightRules and pairs of names, each as an argument.")
        self.rules = [rule if isinstance(rule, WeightRule) else WeightRule(*rule) for rule in rules]

    def to_model(self, stored: Checkpoint) -> Checkpoint:
        """The checkpoint with the model's names and shapes, as lazy views."""
        tensors = dict(stored.items())
        for rule in self.rules:
            if rule.tied is not None:
                for key in list(tensors):
                    if (stars := _stars(rule.tied, key)) is not None:
                        tensors.setdefault(_filled(rule.names[_STORED][0], stars), tensors[key])
        mapped = self._convert(tensors, _MODEL)
        result = Checkpoint(
            stored.path,
            stored.format,
            mapped,
            stored.plain_values,
            {},
            stored.skipped,
            stored.hashed,
            stored.value_paths,
        )
        result.origin = stored.origin
        # A model that shares the tensor has no name of its own for the copy.
        result.optional = {
            _filled(rule.names[_MODEL][0], stars)
            for key, tensor in tensors.items()
            if (found := self._match(key, _STORED))
            for rule, stars in [found]
            if rule.tied is not None and tensors.get(_filled(rule.tied, stars)) is tensor
        }
        return result

    def to_stored(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """The model's tensors with the stored names and shapes, as lazy views."""
        mapped = self._convert(tensors, _STORED)
        for key, tensor in list(mapped.items()):
            rule, stars = self._match(key, _STORED) or (None, ())
            other = mapped.get(_filled(rule.tied, stars)) if rule and rule.tied else None
            if other is not None and (other is tensor or other.signature() == tensor.signature()):
                del mapped[key]
        return mapped

    def _match(self, key: str, side: int) -> tuple[WeightRule, tuple[str, ...]] | None:
        found = ((rule, _stars(name, key)) for rule in self.rules for name in rule.names[side])
        return next(((rule, stars) for rule, stars in found if stars is not None), None)

    def _convert(self, tensors: Mapping[str, StoredTensor], to: int) -> dict[str, StoredTensor]:
        result: dict[str, StoredTensor] = {}
        done: set[str] = set()
        applied_scales = set()
        for key in (key for key in tensors if key not in done):
            match = self._match(key, 1 - to)
            rule, stars = match or (WeightRule(key, key), ())
            sources, targets = ([_filled(name, stars) for name in rule.names[side]] for side in (1 - to, to))
            if absent := [name for name in sources if name not in tensors]:
                raise CheckpointError(
                    f"the mapping joins {brief(key)} with {brief(absent)}, which is missing."
                )
            try:
                views = rule.convert([tensors[name] for name in sources], to)
            except ArgumentError as error:
                raise ArgumentError(f"the mapping does not fit {brief(key)}: {error}") from None
            done.update(sources)
            for part in map(tensors.__getitem__, sources):
                if isinstance(part, ScaledTensor) and views[0] is not part:
                    applied_scales.add(id(part.scale))
            for name, view in zip(targets, views, strict=True):
                if name in result or (match and self._match(name, to) != match):
                    raise ArgumentError(
                        f"the mapping turns {brief(key)} into {brief(name)}, which another rule or tensor claims "
                        "too, so the way back would differ. Give it a rule of its own, ahead of the others."
                    )
                result[name] = view
        return {key: tensor for key, tensor in result.items() if id(tensor) not in applied_scales}


def stored_names(mapping: WeightMap, key: str) -> list[str]:
    """What a rule makes of the model's `key`, if one fits."""
    match = mapping._match(key, _MODEL)
    return [_filled(name, match[1]) for name in match[0].names[_STORED]] if match else []


def checked_mapping(mapping: Any) -> WeightMap | None:
    if mapping is not None and not isinstance(mapping, WeightMap):
        raise ArgumentTypeError(f"mapping is {kind_of(mapping)}. Pass a checkpoint.WeightMap.")
    return mapping


@functools.lru_cache(maxsize=1024)
def _pattern(name: str) -> re.Pattern[str]:
    return re.compile("(.+?)".join(map(re.escape, name.split("*"))), re.DOTALL)


def _stars(name: str, key: str) -> tuple[str, ...] | None:
    match = _pattern(name).fullmatch(key)
    return None if match is None else match.groups()


def _filled(name: str, stars: Sequence[str]) -> str:
    texts = iter(stars)
    return re.sub(r"\*", lambda star: next(texts, star[0]), name)
