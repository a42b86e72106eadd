"""One call on DistTensors, against the same call on dense tensors: values, shapes, dtypes and gradients."""

import ast
import zlib

import numpy as np
import paddle
import paddle.nn.functional as F
from support import local, mesh_from, read_placements, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import version, world

_values = np.random.default_rng(0)


def _normal(*shape):
    return _values.standard_normal(shape).astype("float32")


# On 2, 3 and 4 ranks these sizes split evenly, unevenly, and with empty shards.
OPERANDS = {
    "x": _normal(6, 5),
    "y": _normal(6, 5),
    "p": _values.uniform(0.15, 0.85, (6, 5)).astype("float32"),
    "t": _normal(4, 5, 6),
    "w": _normal(5, 4),
    "row": _normal(5),
    "col": _normal(6, 1),
    "one": _normal(1),
    "s": _normal(),
    "square": _normal(5, 5) / 2 + 2 * np.eye(5, dtype="float32"),
    "image": _normal(5, 4, 6, 5),
    "filters": _normal(4, 4, 3, 3),
    "channel": _normal(4),
    "i": _values.integers(0, 6, (6, 5)),
    "j": _values.integers(0, 6, (6, 5)),
    "m": _values.random((6, 5)) < 0.6,
    "n": _values.random((6, 5)) < 0.5,
    "rows": np.array([4, 0, 5, 4, 2, 1]),
    "order": np.array([3, 0, 5, 1, 4, 2]),
    "classes": np.array([4, 0, 2, 1, 2, 3]),
    "ids": _values.integers(0, 6, (3, 4)),
    # These split evenly.
    "a": _normal(4, 8),
    "b": _normal(4, 8),
    "cube": _normal(4, 4, 8),
    "long": _normal(8),
    "picks": np.array([3, 0, 3, 1]),
}
# For a job of four ranks. The ranks outside a smaller mesh sit the call out.
GRIDS = [[0, 1], [3, 1, 2], [0, 1, 2, 3], [[0, 1], [2, 3]], [[0, 1], [2, 3]], [[[0, 2]], [[1, 3]]]]


def changed(tensor, change):
    copy = tensor.clone()
    change(copy)
    return copy


def put(tensor, index, value):
    return changed(tensor, lambda copy: copy.__setitem__(index, value))


def batch_norm(x, scale, training, **options):
    mean, variance = scale.detach() * 0.5, scale.detach().abs() + 1
    return F.batch_norm(x, mean, variance, scale, scale * 2, training, **options), mean, variance


SCOPE = {"paddle": paddle, "F": F, "np": np, "changed": changed, "put": put, "batch_norm": batch_norm}


def operands_of(call):
    nodes = ast.walk(ast.parse(call))
    return sorted({node.id for node in nodes if isinstance(node, ast.Name) and node.id in OPERANDS})


def sample_layouts(call, sample, grids=GRIDS, nests=version.HAS_NESTED_SHARDS):
    """A grid, and for each operand its placements as in `support.read_placements`, or None to leave it dense."""
    random = np.random.default_rng([zlib.crc32(call.encode()), sample])
    grid, layouts = grids[random.integers(len(grids))], {}
    for at, name in enumerate(random.permutation(operands_of(call)).tolist()):
        array, words = OPERANDS[name], []
        for _ in range(np.ndim(grid)):
            splits = [f"S{dim}" for dim in range(array.ndim) if nests or f"S{dim}" not in words]
            words.append(str(random.choice([*splits * 2, "R", *["P"] * (array.dtype.kind == "f")])))
        layouts[name] = None if at and random.random() < 0.15 else " ".join(words)
    return grid, layouts


def with_factors(call, sample, layouts):
    """In each operand that is split, one axis gets a split factor: mostly the same in all, so that they agree."""
    random = np.random.default_rng([zlib.crc32(call.encode()), sample, 1])
    usual, changed = random.choice([2, 2, 3]), {}
    for name, text in layouts.items():
        words = (text or "").split()
        if axes := [axis for axis, word in enumerate(words) if word[0] == "S"]:
            words[random.choice(axes)] += f"/{usual if random.random() < 0.8 else random.integers(1, 5)}"
        changed[name] = text and " ".join(words)
    return changed


def distribute(array, mesh, words):
    """A Partial's addends all differ from zero, so that an operator that takes one for the sum is found out."""
    placements = read_placements(words)
    tensor = dtx.shard_tensor(array, mesh, placements)
    if world.rank() in mesh.process_ids:
        position = np.argwhere(np.asarray(mesh.mesh) == world.rank())[0]
        for axis in (axis for axis, word in enumerate(words.split()) if word == "P"):
            piece = dtx.dtensor_to_local(tensor)
            if 0 not in piece.shape:
                piece.add_(paddle.full_like(piece, (position[axis] - (mesh.shape[axis] - 1) / 2) / 2))
    return tensor


def flat(found):
    """A list of numbers is one result."""
    if isinstance(found, list | tuple) and not all(np.isscalar(item) for item in found):
        return [leaf for item in found for leaf in flat(item)]
    return [found]


def value_of(result):
    if isinstance(result, paddle.Tensor):
        return (
            whole(result)
            if result.is_dist()
            else local(result)
            if 0 not in result.shape
            else np.empty(result.shape)
        )
    return np.asarray(result)


def run(call, tensors, with_gradients):
    """The results, and the operands' gradients for a loss that weighs every element differently."""
    for tensor in tensors.values():
        tensor.stop_gradient = not (with_gradients and tensor.dtype == paddle.float32)
    results = flat(eval(call, SCOPE | tensors))
    loss = None
    for result in results:
        is_real = isinstance(result, paddle.Tensor) and result.dtype in (paddle.float32, paddle.float64)
        if is_real and not result.stop_gradient and 0 not in result.shape:
            weights = np.cos(np.arange(np.prod(result.shape, dtype=int)) + 0.5).reshape(result.shape)
            term = (result.astype("float32") * paddle.to_tensor(weights, "float32")).sum()
            loss = term if loss is None else loss + term
    if loss is not None:
        loss.backward()
    return results, {name: tensor.grad for name, tensor in tensors.items()}


def run_dense(call, with_gradients):
    return run(call, {name: paddle.to_tensor(OPERANDS[name]) for name in operands_of(call)}, with_gradients)


def compare(found, expected, what):
    if isinstance(expected, paddle.Tensor):
        assert (list(found.shape), found.dtype) == (list(expected.shape), expected.dtype), what
    found, expected = value_of(found), value_of(expected)
    if expected.size:
        tolerance = 2e-3 if expected.dtype == np.float16 else 2e-4
        np.testing.assert_allclose(found, expected, tolerance, tolerance / 4, err_msg=what)


def dense_abilities(call):
    """Whether dense Paddle can run the call, and its backward. Older releases lack some."""
    for with_gradients in (True, False):
        try:
            run_dense(call, with_gradients)
        except Exception:
            continue
        return True, with_gradients
    return False, False


def check(call, sample, with_gradients, has_factors=False):
    grid, layouts = sample_layouts(call, sample)
    check_on(call, grid, with_factors(call, sample, layouts) if has_factors else layouts, with_gradients)


def check_on(call, grid, layouts, with_gradients):
    mesh = mesh_from(grid)
    if world.rank() not in mesh.process_ids:
        return
    expected, expected_gradients = run_dense(call, with_gradients)
    tensors = {
        name: paddle.to_tensor(OPERANDS[name]) if words is None else distribute(OPERANDS[name], mesh, words)
        for name, words in layouts.items()
    }
    # Twice, since the second call takes the route's native shortcut.
    for _ in range(2):
        found, gradients = run(call, tensors, with_gradients)
        assert len(found) == len(expected)
        for at, pair in enumerate(zip(found, expected, strict=True)):
            compare(*pair, f"result {at}")
        for name, gradient in expected_gradients.items():
            if gradient is not None or gradients[name] is not None:
                zeros = paddle.zeros(OPERANDS[name].shape)
                compare(
                    *(zeros if each is None else each for each in (gradients[name], gradient)),
                    f"gradient of {name}",
                )
            tensors[name].clear_gradient(False)
    for name, tensor in tensors.items():
        compare(tensor, paddle.to_tensor(OPERANDS[name]), f"{name} afterwards")
