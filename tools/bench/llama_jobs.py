"""Training steps and generation of a small Llama. Each backend's results are checked against its own dense model."""

import statistics
import time

import numpy as np

from .measuring import timed

CONFIG = {
    "vocab_size": 16000,
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}
BATCH, LENGTH, LEARNING_RATE = 16, 32, 0.5
_STEPS, _PROMPT, _NEW_TOKENS = 15, [5, 17, 3, 99, 1200, 8001, 15999, 42], 8


def _batch(step):
    return np.random.default_rng(step).integers(0, CONFIG["vocab_size"], (BATCH, LENGTH + 1))


def step(split):
    """`split` is "tensor" or "data". The floor is the dense model on this rank's share of the batch."""

    def job(backend, folder, scale):
        reference, dense, sharded = (backend.llama(each) for each in (None, None, split))
        for number in range(2):  # the second loss shows the first update
            np.testing.assert_allclose(sharded.step(_batch(0)), reference.step(_batch(0)), 1e-4)
            dense.step(_batch(number)[backend.rank :: backend.size])
        del reference

        def seconds(model, ids):
            backend.barrier()
            start = time.perf_counter()
            model.step(ids)
            backend.barrier()  # a step lasts until its slower rank is done
            return time.perf_counter() - start

        figures = timed(backend, lambda: sharded.step(_batch(1)), lambda loss: None, repeats=1)
        seconds(dense, _batch(1)[backend.rank :: backend.size]), seconds(sharded, _batch(1))
        pairs = [
            (seconds(dense, ids[backend.rank :: backend.size]), seconds(sharded, ids))
            for ids in map(_batch, range(_STEPS))
        ]
        return figures | {
            "seconds": statistics.median(own for _, own in pairs),
            "over_floor": statistics.median(own / floor for floor, own in pairs),
        }

    return job


def generation(backend, folder, scale):
    expected, model = backend.llama(None).generate(_PROMPT, _NEW_TOKENS), backend.llama("tensor")
    model.generate(_PROMPT, _NEW_TOKENS)
    figures = timed(
        backend,
        lambda: model.generate(_PROMPT, _NEW_TOKENS),
        lambda tokens: np.testing.assert_equal(tokens, expected),
    )
    return figures | {"seconds": figures["seconds"] / _NEW_TOKENS}
