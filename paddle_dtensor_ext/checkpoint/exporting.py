"""`export`. It needs Paddle only for a source that holds Paddle's objects."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ..storage.export_writing import write_files
from ..storage.exporting import plan_export
from ..storage.limits import MAX_NESTING
from ..storage.paths import Options, PathLike
from ..storage.weight_map import WeightMap


def export(
    source: Any,
    path: PathLike,
    *,
    format: str = "safetensors",
    dtype: Any = None,
    mapping: WeightMap | None = None,
    like: PathLike | None = None,
    strict: bool = True,
    ignore: str | Iterable[str] = (),
    config: Mapping[str, Any] | None = None,
    prefix: str = "",
    storage_options: Options = None,
) -> None:
    """Write a Layer, a checkpoint, or a dict of tensors or lazy views, as safetensors or a .pdparams.

    `path` is one file if it ends in the format's extension, and else a folder in the hub's layout; the format
    "paddlenlp" is safetensors as PaddleNLP reads them. `prefix` takes one part of the source, `mapping` gives it
    the stored names and shapes, and `dtype` casts the floats. `like` is the model whose config and tokenizer go
    along, and whose keys and shapes must match, except those that `ignore` names by their stored names, as for a
    new head. `strict=False` skips that check. `config` replaces top-level entries of the config, such as
    `id2label`, and is required if an ignored tensor has another shape.

    It streams in bounded memory. If the source holds DistTensors, every rank of the job calls it; otherwise it
    does not communicate, so call it on one.

    - `like` is by default the source, if that is a model's folder. Its config gets the written dtype.
    - A DistModel gives its weights alone, unless the source holds its optimizer too.
    - PaddleNLP has names and layouts of its own, so pass a mapping with that format.
    - A uint16 array is written as integers, with a warning, since Paddle's `numpy()` gives bfloat16 in that form.
    - A folder is split into files of 5 GB. Nothing is replaced until every new file is complete.

    >>> dtx.checkpoint.export({"fc.weight": np.ones((2, 3), "float32")}, "first")
    >>> stored = dtx.checkpoint.open("first")
    >>> dtx.checkpoint.export({"dense.weight": stored["fc.weight"].T}, "hub", dtype="bfloat16")
    >>> dtx.checkpoint.open("hub")["dense.weight"]
    StoredTensor(shape=[3, 2], dtype=bfloat16)
    """

    def write(tensors: Any) -> None:
        write_files(
            plan_export(
                tensors,
                path,
                format,
                dtype,
                prefix=prefix,
                mapping=mapping,
                like=like,
                strict=strict,
                ignore=ignore,
                config=config,
                options=storage_options,
            )
        )

    if _is_live(source):
        from . import live_export

        live_export.export(source, write)
    else:
        write(source)


def _is_live(source: Any, depth: int = 0) -> bool:
    if (paddle := sys.modules.get("paddle")) is None or depth > MAX_NESTING:
        return False
    if isinstance(source, Mapping):
        return any(_is_live(item, depth + 1) for item in source.values())
    return isinstance(
        source, paddle.Tensor | paddle.nn.Layer | paddle.distributed.auto_parallel.api.DistModel
    )
