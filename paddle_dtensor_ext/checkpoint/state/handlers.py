"""The stateful objects that a state may hold. To add a sort, write its `Handler` and list it in `HANDLERS`."""

import random

import numpy as np
import paddle
from paddle.base import core

from ...models.data_position import is_loader
from ...params import optimizers
from . import dist_models, objects
from .entries import Handler
from .layers import collect_layer
from .loaders import collect_loader
from .optimizer_entries import collect_optimizer

# The first that matches an object collects it. The modules stand for their global generators.
HANDLERS: tuple[Handler, ...] = (
    *dist_models.HANDLERS,
    Handler(lambda item: isinstance(item, paddle.nn.Layer), collect_layer),
    Handler(optimizers.is_optimizer, collect_optimizer),
    Handler(is_loader, collect_loader),
    Handler(lambda item: isinstance(item, core.GeneratorState), objects.collect_paddle_state),
    Handler(lambda item: isinstance(item, core.Generator), objects.collect_paddle_generator),
    Handler(lambda item: item is random or isinstance(item, random.Random), objects.collect_python_generator),
    Handler(
        lambda item: item is np.random or isinstance(item, np.random.Generator | np.random.RandomState),
        objects.collect_numpy_generator,
    ),
    Handler(lambda item: callable(getattr(item, "state_dict", None)), objects.collect_object),
)
