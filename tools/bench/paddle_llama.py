"""The Llama of examples/llama with its plan, on this package or on stock Paddle."""

import fnmatch

import paddle
import paddle.distributed as dist

from examples.llama import model, plan

from .llama_jobs import CONFIG, LEARNING_RATE


class PaddleLlama:
    def __init__(self, backend, split):
        paddle.seed(0)
        self._backend, self._split, self._model = backend, split, model.Llama(CONFIG)
        placements = plan.plan_for(self._model) if split == "tensor" else {}
        for name, parameter in list(self._model.named_parameters()) if split else ():
            found = (each[1:] for pattern, each in placements.items() if fnmatch.fnmatch(name, pattern))
            path, _, attribute = name.rpartition(".")
            sharded = backend.api.shard_tensor(parameter, backend.mesh, next(found, [dist.Replicate()]))
            setattr(dict(self._model.named_sublayers())[path], attribute, sharded)
        self._optimizer = paddle.optimizer.SGD(LEARNING_RATE, self._model.parameters())

    def step(self, ids):
        ids = self._backend.shard(ids, 0) if self._split == "data" else paddle.to_tensor(ids)
        loss = model.loss_of(self._model(ids[:, :-1]), ids[:, 1:])
        loss.backward()
        self._optimizer.step()
        self._optimizer.clear_grad(False)
        return loss.item()

    def generate(self, prompt, count):
        return model.generate(self._model, prompt, count)
