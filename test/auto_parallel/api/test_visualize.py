import io
import re
import sys
import types
from xml.etree import ElementTree

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import Partial, Replicate, Shard

import paddle_dtensor_ext as dtx

LINE = dist.ProcessMesh([0, 1], dim_names=["x"])


@pytest.fixture(autouse=True)
def terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


def mesh_of(*shape):
    return dist.ProcessMesh(np.arange(np.prod(shape)).reshape(shape), dim_names=list("xyz"[: len(shape)]))


def drawn(*args, **kwargs):
    file = io.StringIO()
    dtx.visualize(*args, **kwargs, file=file)
    return file.getvalue()


def cells(*args, **kwargs):
    page = ElementTree.fromstring(drawn(*args, **kwargs, format="html").replace("<br>", "<br/>"))
    return [[list(cell.itertext()) for cell in row] for row in page.iter("tr")]


@pytest.mark.core
def test_a_dist_tensor_is_drawn_with_its_ranks_boxes_and_sizes(capsys):
    mesh = dist.ProcessMesh([[0, 2], [3, 1]], dim_names=["x", "y"])
    dtx.visualize(dtx.shard_tensor(np.zeros((5, 600), "float32"), mesh, [Shard(1), Shard(0)]))
    assert capsys.readouterr().out.splitlines() == [
        "float32 [5, 600] as [Shard(1), Shard(0)] on mesh(x=2, y=2)",
        "+--------------------+--------------------+",
        "| rank 0             | rank 3             |",
        "| [0:3, 0:300]       | [0:3, 300:600]     |",
        "| 3 x 300, 3.516 KiB | 3 x 300, 3.516 KiB |",
        "+--------------------+--------------------+",
        "| rank 2             | rank 1             |",
        "| [3:5, 0:300]       | [3:5, 300:600]     |",
        "| 2 x 300, 2.344 KiB | 2 x 300, 2.344 KiB |",
        "+--------------------+--------------------+",
        "A rank holds 2.344 KiB to 3.516 KiB of the tensor's 11.72 KiB.",
    ]


def test_the_boxes_drawn_are_those_that_real_ranks_hold():
    whole = np.arange(3 * 5 * 7).reshape(3, 5, 7)

    def layout():
        return mesh_of(2, 2), [Shard(2), Shard(1)]

    held = dtx.testing.run_ranks(lambda: dtx.dtensor_to_local(dtx.shard_tensor(whole, *layout())).numpy(), 4)
    named = {int(name[5:]): box for row in cells(whole.shape, *layout()) for name, box, _ in row}
    assert sorted(named) == [0, 1, 2, 3]
    for rank, box in named.items():
        index = tuple(slice(int(start), int(stop)) for start, stop in re.findall(r"(\d+):(\d+)", box))
        assert np.array_equal(whole[index], held[rank])


def test_replicas_and_addends_share_a_cell():
    assert cells([4, 2], mesh_of(2, 3), [Shard(0), Replicate()]) == [
        [["ranks 0-2", "[0:2, 0:2]", "2 x 2"]],
        [["ranks 3-5", "[2:4, 0:2]", "2 x 2"]],
    ]
    text = drawn([4], mesh_of(2, 2), [Partial(), Shard(0)])
    assert "| ranks 0, 2 | ranks 1, 3 |" in text
    assert "the sum of what its ranks hold along mesh axis 'x'" in text


def test_empty_shards_scalars_and_three_sharded_dims_are_drawn():
    assert cells([2], mesh_of(3), [Shard(0)])[0][2] == ["rank 2", "[2:2]", "0, empty"]
    assert "Ranks with an empty shard: 1 of 3." in drawn([2], mesh_of(3), [Shard(0)])
    assert cells([], LINE, [Replicate()], dtype="bfloat16") == [[["ranks 0, 1", "[]", "scalar, 2 B"]]]
    rows = cells([2, 2, 2], mesh_of(2, 2, 2), [Shard(2), Shard(1), Shard(0)])
    assert [[int(cell[0][5:]) for cell in row] for row in rows] == [[0, 4], [2, 6], [1, 5], [3, 7]]


def test_a_mesh_of_thousands_fits_the_terminal_and_shows_its_last_shard():
    text = drawn([2**20, 2**16], mesh_of(16, 16, 16), [Replicate(), Shard(0), Shard(1)], dtype="float16")
    assert max(map(len, text.splitlines())) <= 100
    assert len(text.splitlines()) < 40
    assert "ranks 255, 511, ..., 4095 (16)" in text
    assert "A rank holds 512 MiB of the tensor's 128 GiB." in text


def test_another_layout_can_be_tried_on_a_dense_or_distributed_tensor():
    expected = drawn([4, 6], LINE, [Shard(1)], dtype="int64")
    dense = paddle.zeros([4, 6], "int64")
    assert drawn(dense, LINE, [Shard(-1)]) == expected
    assert drawn(dtx.shard_tensor(dense, LINE, [Shard(0)]), placements=[Shard(1)]) == expected


def test_a_notebook_gets_escaped_html_with_a_text_fallback(monkeypatch, capsys):
    shown = []
    ipython = types.SimpleNamespace(
        get_ipython=lambda: types.SimpleNamespace(kernel=object()),
        display=types.SimpleNamespace(display=lambda bundle, raw: shown.append(bundle)),
    )
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    arguments = ([4], dist.ProcessMesh([0, 1], dim_names=["<i>"]), [Shard(0)])
    dtx.visualize(*arguments)
    assert capsys.readouterr().out == ""
    assert "mesh(&lt;i&gt;=2)" in shown[0]["text/html"]
    assert shown[0]["text/plain"] + "\n" == drawn(*arguments)


@pytest.mark.parametrize(
    ("args", "kwargs", "told"),
    [
        ((paddle.ones([2]),), {}, "has no layout"),
        (([4], LINE), {}, "a mesh and placements"),
        (([4], LINE, [Shard(1)]), {}, "1-d tensor lacks"),
        (("big", LINE, [Shard(0)]), {}, "list of integers"),
        (([4], LINE, [Shard(0)]), {"format": "svg"}, "'text' or 'html'"),
    ],
)
def test_bad_arguments_are_refused(args, kwargs, told):
    with pytest.raises(dtx.DTensorError, match=f"^visualize: .*{told}"):
        dtx.visualize(*args, **kwargs)
