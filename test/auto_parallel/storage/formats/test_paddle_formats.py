"""Files that real Paddle versions wrote (tools/make_format_fixtures.py), and others in their formats."""

import shutil

import numpy as np
import pytest
from paths import FIXTURES
from safetensors.numpy import save_file
from stored import assert_holds, counting, dump

from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.errors import CheckpointError
from paddle_dtensor_ext.storage import concat, open_checkpoint

BFLOAT16 = np.array([1.5, -2], dtypes.BFLOAT16)


@pytest.fixture(params=["2.6.2", "3.0.0", "3.2.2", "3.3.1"])
def written(request):
    return FIXTURES / request.param


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_a_state_dict_is_read_under_every_protocol(written, protocol):
    stored = open_checkpoint(written / f"protocol{protocol}.pdparams")
    expected = {"transposed": counting(3, 4).T, "bf16": BFLOAT16, "scalar": np.array(7)}
    assert_holds(stored, {**expected, "mask": np.array([True, False])})
    assert set(stored.parameter_names) == set(stored) and not stored.plain_values


def test_nested_entries_get_dotted_keys_and_plain_values_stay_apart(written):
    stored = open_checkpoint(written / "nested.pdparams")
    model = {"model.weight": counting(3, 4), "model.bias": np.zeros(4, "f4")}
    assert_holds(stored, {**model, "list.0": counting(2), "raw": counting(2)})
    assert stored.plain_values == {"list.1": 3, "loss": 0.25, "sizes": [1, (2, None)], "名": "字"}
    assert stored.parameter_names["model.weight"] == "linear_0.w_0"


@pytest.mark.parametrize("path", ["pair", "pair/model"])
def test_a_pdparams_and_its_pdopt_open_together(written, path):
    stored = open_checkpoint(written / path)
    moment = stored[f"{stored.parameter_names['weight']}_moment1_0"]
    np.testing.assert_array_equal(moment.numpy(), np.full((3, 4), 0.5))
    assert stored.plain_values["LR_Scheduler.last_epoch"] == 1


@pytest.mark.core
@pytest.mark.parametrize("path", ["distcp", "distcp/0.metadata", "distcp/2_0.distcp"])
def test_distcp_pieces_are_put_together(written, path):
    expected = {"grid": counting(4, 6), "copies": counting(4, 2), "bf16": BFLOAT16, "scalar": np.array(7)}
    if written.name != "2.6.2":
        expected["uneven"] = counting(10, 2)
    stored = open_checkpoint(written / path)
    assert_holds(stored, {f"model.{key}": array for key, array in expected.items()})
    assert set(stored.parameter_names) == set(stored)


@pytest.mark.parametrize("version", ["3.2.2", "3.3.1"])
def test_flattened_distcp_pieces_may_overlap(version):
    assert_holds(open_checkpoint(FIXTURES / version / "flattened"), {"flat": counting(6, 4)})


def test_distcp_data_may_be_safetensors_with_replicas():
    assert_holds(open_checkpoint(FIXTURES / "3.3.1/safetensors"), {"grid": counting(4, 6), "bf16": BFLOAT16})


def test_distcp_float8_is_told_from_int8_by_the_metadata():
    assert_holds(
        open_checkpoint(FIXTURES / "3.3.1/float8"), {"w": BFLOAT16.astype("f4").astype(dtypes.FLOAT8_E4M3FN)}
    )


@pytest.mark.parametrize("folder", ["resharded_again", "fewer_ranks"])
def test_distcp_metadata_that_an_earlier_save_left_is_refused(folder):
    with pytest.raises(CheckpointError, match="0_0.distcp does not match 0.metadata.*new folder"):
        open_checkpoint(FIXTURES / "3.3.1" / folder)


def test_the_highest_distcp_id_wins_and_ids_are_matched_exactly(tmp_path):
    shutil.copytree(FIXTURES / "3.0.0/distcp", tmp_path, dirs_exist_ok=True)
    newer = FIXTURES / "3.2.2/flattened"
    for rank in range(4):
        shutil.copy(newer / f"{rank}_0.distcp", tmp_path / f"{rank}_10.distcp")
    with pytest.raises(CheckpointError, match="10.metadata is missing.*Open 0.metadata"):
        open_checkpoint(tmp_path)
    metadata = (newer / "0.metadata").read_bytes()
    for rank in range(4):
        metadata = metadata.replace(b"\x0a%d_0.distcp" % rank, b"\x0b%d_10.distcp" % rank)
    (tmp_path / "10.metadata").write_bytes(metadata)
    assert_holds(open_checkpoint(tmp_path), {"flat": counting(6, 4)})
    assert "model.grid" in open_checkpoint(tmp_path / "0.metadata")


def test_a_missing_distcp_file_fails_only_the_reads_that_need_it(tmp_path):
    shutil.copytree(FIXTURES / "3.3.1/distcp", tmp_path, dirs_exist_ok=True)
    (tmp_path / "3_0.distcp").unlink()
    uneven = open_checkpoint(tmp_path)["model.uneven"]
    np.testing.assert_array_equal(uneven[:9].numpy(), counting(9, 2))
    with pytest.raises(CheckpointError, match="3_0.distcp is missing"):
        uneven.files()


@pytest.mark.parametrize("path", ["static", "static/model", "static/model_dist1.pdparams"])
def test_static_pieces_follow_their_mesh(written, path):
    assert_holds(open_checkpoint(written / path), {"grid": counting(4, 6), "copies": counting(4, 2)})


def test_static_files_are_ordered_by_rank_and_may_be_uneven_or_of_one_stage(tmp_path):
    whole = counting(2, 23)
    for rank in range(12):
        attributes = {"w": {"process_shape": [12], "process_group": list(range(12)), "dims_mapping": [-1, 0]}}
        state = {"w": whole[:, 2 * rank : 2 * rank + 2], "unknown": np.zeros(2)}
        if rank == 10:
            attributes["late"] = {"process_shape": [1], "process_group": [10], "dims_mapping": [-1]}
            state["late"] = counting(3)
        dump(tmp_path / f"m_dist{rank}.pdattr", attributes)
        dump(tmp_path / f"m_dist{rank}.pdparams", state)
    stored = open_checkpoint(tmp_path)
    assert_holds(stored, {"w": whole, "late": counting(3)})
    assert list(stored.skipped) == ["unknown"]
    for path in tmp_path.glob("m_dist11.*"):
        path.unlink()
    with pytest.raises(CheckpointError, match="m_dist11.pdparams is missing"):
        open_checkpoint(tmp_path)


def test_fleet_shards_are_joined_by_the_caller(tmp_path):
    a, b = counting(3, 4), -counting(3, 4)
    for rank, columns in enumerate([np.s_[:, :2], np.s_[:, 2:]]):
        dump(tmp_path / f"model_state.tp0{rank}.pdparams", {"fused": np.hstack([a[columns], b[columns]])})
    with pytest.raises(CheckpointError, match="Fleet shards.*concat"):
        open_checkpoint(tmp_path)
    shards = [open_checkpoint(path)["fused"].reshape(3, 2, -1) for path in sorted(tmp_path.iterdir())]
    np.testing.assert_array_equal(concat(shards, 2).reshape(3, -1).numpy(), np.hstack([a, b]))


def test_the_families_of_a_unified_checkpoint_open_together(tmp_path):
    families = {
        "model": {"w": BFLOAT16.view("u2")},
        "optimizer": {"w/moment1_0": counting(2)},
        "master_weights": {"w": BFLOAT16.astype("f4")},
    }
    for family, tensors in families.items():
        name = f"{family}-00001-of-00001.safetensors"
        save_file(tensors, tmp_path / name, {"format": "np"})
        index = f'{{"weight_map": {{"{next(iter(tensors))}": "{name}"}}}}'
        (tmp_path / f"{family}.safetensors.index.json").write_text(index)
    dump(tmp_path / "scheduler.pdparams", {"last_epoch": 3})
    expected = {"w": BFLOAT16, "w/moment1_0": counting(2), "master_weights.w": BFLOAT16.astype("f4")}
    assert_holds(open_checkpoint(tmp_path), expected)
    assert_holds(open_checkpoint(tmp_path / "model.safetensors.index.json"), {"w": BFLOAT16})


def test_an_array_that_was_cut_into_parts_is_whole_again(tmp_path):
    parts = {"w@@.0": counting(12)[:7], "w@@.1": counting(12)[7:]}
    table = {"UnpackBigParamInfor@@": {"w": {"OriginShape": (3, 4), "slices": list(parts)}}}
    names = {"StructuredToParameterName@@": {"w": "linear_0.w_0"}}
    stored = open_checkpoint(dump(tmp_path / "w", {**parts, **table, **names}, 3))
    assert_holds(stored, {"w": counting(3, 4)})
    assert stored.parameter_names == {"w": "linear_0.w_0"}
