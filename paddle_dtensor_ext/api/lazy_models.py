"""A DistModel of lazy parameters."""

from typing import Any

from paddle.distributed.auto_parallel import api

from ..models import materializing
from ..params import lazy
from ..runtime import hooks, tensors, version
from ..runtime.patcher import Patcher
from ..static import dist_model


@hooks.LAZY_DIST_MODEL.implement
def _apply(patcher: Patcher) -> None:
    if version.HAS_DISTRIBUTED_PIR:
        patcher.wrap(api.DistModel, "train", _train)


def _train(stock: Any, self: Any) -> None:
    """The first call hands the parameters to the program, so they must have their values."""
    if self._in_pir_mode and not self._engine._has_prepared["train"]:
        layer = dist_model.layer_of(self)
        meshes = {spec.layout.mesh for p in layer.parameters() if (spec := tensors.spec_or_none(p))}
        armed = [p for p in layer.parameters() if lazy.init_function_of(p)]
        lazy.agree_on(((p, meshes) for p in armed), "DistModel.train")
        if any(lazy.is_lazy(p) and lazy.init_function_of(p) for p in armed):
            materializing.fill_layer(layer, None)
    stock(self)
