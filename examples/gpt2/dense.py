"""GPT-2 in plain Paddle on the hub's own tensors: what the sharded model must equal."""

import math

import paddle
import paddle.nn.functional as F


class DenseGPT2:
    def __init__(self, config, arrays):
        self._config = config
        self._weights = {
            name: paddle.create_parameter(
                array.shape, "float32", default_initializer=paddle.nn.initializer.Assign(array)
            )
            for name, array in arrays.items()
        }

    def parameters(self):
        return list(self._weights.values())

    def loss(self, rows):
        return F.cross_entropy(self._logits(paddle.to_tensor(rows[:, :-1])), paddle.to_tensor(rows[:, 1:]))

    @paddle.no_grad()
    def generate(self, prompt, count):
        ids = list(prompt)
        for _ in range(count):
            ids.append(self._logits(paddle.to_tensor([ids]))[0, -1].argmax().item())
        return ids[len(prompt) :]

    def _logits(self, ids):
        words = self._weights["wte.weight"]
        x = F.embedding(ids, words) + self._weights["wpe.weight"][: ids.shape[1]]
        for index in range(self._config["n_layer"]):
            block = f"h.{index}."
            qkv = self._linear(block + "attn.c_attn", self._norm(block + "ln_1", x))
            x = x + self._linear(block + "attn.c_proj", self._attend(qkv))
            inner = self._linear(block + "mlp.c_fc", self._norm(block + "ln_2", x))
            x = x + self._linear(block + "mlp.c_proj", F.gelu(inner, approximate=True))
        return self._norm("ln_f", x) @ words.T

    def _attend(self, qkv):
        batch, length, _ = qkv.shape
        q, k, v = (
            part.reshape([batch, length, self._config["n_head"], -1]).transpose([0, 2, 1, 3])
            for part in qkv.split(3, axis=-1)
        )
        scores = paddle.matmul(q, k, transpose_y=True) / math.sqrt(q.shape[-1])
        weights = F.softmax(scores + paddle.tril(paddle.ones([length, length])).log())
        return (weights @ v).transpose([0, 2, 1, 3]).reshape([batch, length, -1])

    def _linear(self, name, x):
        return x @ self._weights[name + ".weight"] + self._weights[name + ".bias"]

    def _norm(self, name, x):
        weight, bias = self._weights[name + ".weight"], self._weights[name + ".bias"]
        return F.layer_norm(x, x.shape[-1:], weight, bias, self._config["layer_norm_epsilon"])
