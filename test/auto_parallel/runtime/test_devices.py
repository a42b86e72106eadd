"""Every feature with its tensors in device memory: chosen tests run again, on the fake device."""

import os
import subprocess
import sys

import pytest
from paddle.base import core
from paths import ROOT

from paddle_dtensor_ext.runtime import native, version

TESTS = ROOT / "test/auto_parallel"
CHOSEN = [
    "runtime/check_device_memory.py",
    "runtime/check_device_rules.py",
    "comm/transport/test_transports.py::test_reductions_equal_numpy_for_every_dtype_order_and_split",
    "comm/transport/test_transports.py::test_gathers_and_all_to_alls_equal_numpy_for_every_dtype_order_and_split[nccl]",
    "comm/transport/test_transports.py::test_a_first_call_on_a_full_card_goes_through_the_host",
    "comm/transport/test_transports.py::test_a_save_needs_no_room_on_the_card_and_nccl_takes_over_once_there_is_some",
    "eager/test_reshard.py::test_any_two_layouts_give_the_same_value_and_gradient[0]",
    "mapping/test_collectives.py::test_mapped_functions_have_the_values_and_gradients_of_dense_paddle[0]",
    "eager/test_assignment.py::test_set_value_takes_the_global_value_of_any_source",
    "api/test_creation.py::test_any_other_callable_gives_the_lowest_ranks_result",
    "api/test_creation.py::test_another_callable_may_return_an_array_a_tensor_or_a_parameter",
    "checkpoint/test_load.py::test_views_of_a_hub_file_fill_any_layout",
    "checkpoint/test_save.py::test_a_partial_is_saved_as_its_value",
    "eager/test_split_factor.py::test_every_way_of_making_one_gives_each_rank_its_chunks",
    "ops/test_scaling.py::test_a_partial_gradient_overflows_if_its_sum_does",
    "ops/test_scaling.py::test_gradients_of_every_type_are_unscaled_once_in_their_shards",
    "cli/test_environment_commands.py::test_doctor_on_ranks_tries_the_job_and_leaves_nothing_behind",
]


@pytest.mark.skipif(not hasattr(core, "ProcessGroupCustom"), reason="this Paddle has no custom devices")
@pytest.mark.skipif(
    version.NUMBERS < (3, 3), reason="this Paddle has no CPU fallback known to round half types as a GPU does"
)
@pytest.mark.slow
def test_the_features_work_on_a_device_whose_memory_the_host_cannot_touch(request):
    native.load()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (ROOT / "test/helpers", ROOT)))}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "fake_device.session",
        "-p",
        "no:cacheprovider",
        "-q",
        f"--ranks={request.config.getoption('ranks')}",
        *CHOSEN,
    ]
    result = subprocess.run(command, cwd=TESTS, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
