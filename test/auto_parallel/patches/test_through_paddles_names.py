"""The tests of our own functions, run again with each call going through Paddle's name after install()."""

import paddle
import paddle.distributed as dist
import pytest
from auto_parallel.eager import test_assignment, test_boundary, test_reshard
from auto_parallel.mapping import test_gradients, test_local_map
from paddle.distributed.auto_parallel import api

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.testing import run_ranks

CASES = [
    (test_boundary.test_uneven_pieces_get_one_global_shape,),
    (test_boundary.test_one_leaf_serves_two_training_steps,),
    *(
        (test_boundary.test_shard_dims_count_from_the_end_and_must_exist, maker)
        for maker in test_boundary.MAKERS
    ),
    (test_boundary.test_a_negative_dim_gives_the_shard_of_that_dim,),
    (test_boundary.test_strided_input_is_read_by_value,),
    (test_boundary.test_the_last_shard_may_be_empty,),
    (test_boundary.test_nested_shards_split_as_paddle_splits_them,),
    (test_boundary.test_a_scalar_shards_and_gathers,),
    *((test_boundary.test_a_partial_made_from_a_value_has_that_value, op) for op in ("max", "min", "prod")),
    (test_boundary.test_stop_gradient_is_as_asked,),
    (test_boundary.test_a_distributed_parameter_is_resharded_and_keeps_one_suffix,),
    (test_assignment.test_a_partial_set_from_a_partial_keeps_its_addends,),
    (test_reshard.test_reshards_that_stock_lacks_on_a_cpu,),
    (test_local_map.test_an_uneven_output_gets_its_true_shape,),
    (test_local_map.test_placements_are_checked_or_resharded,),
    (test_local_map.test_a_keyword_is_unwrapped_and_checked_by_its_position_in_the_signature,),
    (test_local_map.test_a_rank_outside_the_mesh_gets_placeholders_and_does_not_run_the_function,),
    (test_gradients.test_a_replicated_weight_gets_the_sum_over_sharded_rows,),
    (test_gradients.test_partial_outputs,),
    *((test_gradients.test_partial_inputs, op) for op in ("sum", "avg")),
    (test_gradients.test_an_all_reduce_inside_with_a_replicated_output,),
]


def version_skips(test):
    return [
        pytest.mark.skipif(*m.args, **m.kwargs) for m in getattr(test, "pytestmark", ()) if m.name == "skipif"
    ]


def name_of(test, *arguments):
    return "-".join([test.__name__, *arguments])


def use_paddles_names():
    dtx.install()
    for name in ("shard_tensor", "reshard", "local_map"):
        setattr(dtx, name, getattr(dist, name))
    dtx.dtensor_from_local, dtx.dtensor_to_local = api.dtensor_from_local, api.dtensor_to_local
    dtx.full_tensor, dtx.set_value = dist.unshard_dtensor, paddle.Tensor.set_value


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=name_of(*case), marks=version_skips(case[0])) for case in CASES]
)
def test_it_holds_through_paddles_names(case, on_each_rank):
    test, *arguments = case
    on_each_rank(use_paddles_names)
    if "run_ranks" in test.__code__.co_names:
        test(*arguments)
    else:  # It gets a process too, so that this one keeps its names.
        run_ranks(test, 1, args=arguments, device="cpu")


@pytest.mark.parametrize("as_tensor", [False, True], ids=["array", "tensor"])
@pytest.mark.parametrize("dtype", test_boundary.DTYPES)
@pytest.mark.on_ranks
def test_every_dtype_shards_and_gathers_through_paddles_names(dtype, as_tensor):
    use_paddles_names()
    test_boundary.test_every_dtype_shards_and_gathers(dtype, as_tensor)
