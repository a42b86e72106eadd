"""The table of all that this package changes in Paddle. A row's code is marked with its `implement`."""

import enum
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .patcher import Patcher

_F = TypeVar("_F", bound=Callable[..., Any])


class When(enum.Enum):
    """When a change is made, and how it is undone."""

    LOAD = "as our code loads, or a rank is forked; it concerns only what is ours, and is never undone"
    NEED = (
        "by each of our functions that needs it, and by install(); uninstall() undoes it unless it has users"
    )
    FIRST_USE = "by the first call of one of our functions, and by install(); uninstall() undoes it for good"
    INSTALL = "by install(); uninstall() undoes it"
    CALL = "for the length of one call, which undoes it"
    OBJECT = "on one object that was passed to us; it ends with that object"


@dataclass(eq=False)
class Hook:
    """`replaces` lists Paddle's names. The code of a row that uninstall() undoes takes a Patcher."""

    when: When
    replaces: str
    why: str
    code: Any = None
    patcher: Patcher | None = None  # None while the hook is off
    users: weakref.WeakSet[Any] = field(
        default_factory=weakref.WeakSet
    )  # Paddle would crash on these without it

    def implement(self, code: _F) -> _F:
        self.code = code
        return code

    def enable(self, *users: Any) -> None:
        for user in users:
            self.users.add(user)
        if self.patcher is None:
            with Patcher() as attempt:
                self.code(attempt)
                self.patcher = attempt.pop_all()
            _enabled.append(self)


CUSTOM_OPS = Hook(When.LOAD, "dtx_*", "The fill kernels and the step of a program are custom ops.")
JIT_OPT_OUT = Hook(When.LOAD, "break_graph_functions eval_frame_skip_file_prefix", "The JIT must stay out.")
FORKS = Hook(When.LOAD, "ThreadDataRegistry", "A rank that run_ranks forks keeps pointers to lost threads.")

LIVE_OPTIMIZERS = Hook(
    When.NEED,
    "Optimizer.__setattr__ Optimizer.__setstate__",
    "A parameter does not know its optimizers, whose master weights and state must follow it.",
)
STOCK_COLLECTIVES = Hook(
    When.NEED,
    "Group.process_group",
    "local_map cannot derive a gradient through Paddle's own collectives, so it counts them.",
)
LAZY_STAGE_3 = Hook(When.NEED, "ShardingStage3._shard_parameter", "It crashes on a parameter with no data.")
SPLIT_FACTORS = Hook(
    When.NEED,
    "ElementwiseBinaryInferSpmd CastInferSpmd",
    "In C++: the sum or the cast of gradients would lose their split_factor, and so shuffle them.",
)
STEPS = Hook(
    When.NEED,
    "call_vjp is_inplace_net _complete_grad_op_chunk_id _get_pir_program_and_executor "
    "FLAGS_new_executor_sequential_run",
    "A step builds its own backward, and all ranks must run their steps in one order.",
)

GATE = Hook(
    When.FIRST_USE,
    "core.eager.ops core.pir.ops _run_custom_op and Tensor's compiled methods, in place",
    "Paddle's sharding rules are wrong for many operators, and for uneven and empty shards.",
)
TENSOR_METHODS = Hook(
    When.FIRST_USE,
    "Tensor.set_value Tensor.get_tensor __deepcopy__ strides get_strides stride _use_gpudnn "
    "_is_initialized clear_gradient _zero_grads _local_value copy_ data grad dist_tensor_to_string",
    "On a DistTensor these lose its layout, fail without data, or gather without their peers.",
)
CONVOLUTION = Hook(When.FIRST_USE, "RingConv2d.apply", "nn.Conv2D calls it for a split width, past the gate.")
ACCUMULATION = Hook(
    When.FIRST_USE,
    "PyLayer.apply Tensor._register_grad_hook",
    "Paddle adds up a leaf's gradients whatever their placements.",
)
BACKWARD_ERRORS = Hook(
    When.FIRST_USE,
    "run_backward run_partial_grad PyLayerBackward.backward Tensor._register_backward_hook",
    "Paddle turns every exception in a backward into an OSError, Ctrl-C's and a signal handler's too.",
)
SEEDS = Hook(
    When.FIRST_USE,
    "run_backward run_partial_grad",
    "Beside a DistTensor they relabel dense tensors in place, and with seeds they may crash.",
)
FINAL_HOOKS = Hook(
    When.FIRST_USE, "_add_backward_final_hook", "The backward inside a mapped call would set them off early."
)
GRADIENT_BUCKETS = Hook(
    When.FIRST_USE,
    "_apply_optimize _register_hook_for_param_grad _dygraph_clip _ShardOptimizer.__init__ "
    "clip_grad_norm_ clip_grad_value_ _create_optimization_pass",
    "Each operator that reads a Partial gradient would reduce it again. A step also checks the replicas.",
)
SCALER = Hook(
    When.FIRST_USE,
    "AmpScaler._unscale AmpScaler._update AmpScaler.minimize GradScaler.step",
    "All ranks must skip a step together. With NumPy 2.4, lowering the scale raises.",
)
FUSED_TENSORS = Hook(
    When.FIRST_USE,
    "save_state_dict load_state_dict reshard",
    "They take a shard with a split_factor for one box, and so shuffle its values.",
)
DRAWS = Hook(
    When.FIRST_USE,
    "Generator.manual_seed Generator.get_state Generator.set_state",
    "Our random operators must start again with a seed, and be replayed by recompute.",
)
RANDOM = Hook(
    When.FIRST_USE,
    "rand_like randn_like randint_like dropout alpha_dropout feature_alpha_dropout normal "
    "Distribution.sample Distribution.rsample Initializer.__call__",
    "These draw dense tensors, which differ between ranks, or give every shard the same values.",
)
TRAINING = Hook(
    When.FIRST_USE,
    "EagerParamBase.initialize Embedding.__init__ Optimizer._create_optimization_pass "
    "_ShardOptimizer.state_dict _ShardOptimizer._shard_accumulator",
    "Paddle builds lazy parameters and optimizer state whole on every rank.",
)
BATCH_SHAPES = Hook(
    When.FIRST_USE,
    "ShardDataloader._get_batch _dtensors_from_list_input",
    "A shard_dataloader takes every rank's piece to have its own shape, unchecked.",
)
DATA_LOADER = Hook(
    When.FIRST_USE,
    "ShardDataloader.__iter__ ShardDataloader.__call__ ShardDataloader.__next__ BatchSampler.__iter__ "
    "DistributedBatchSampler.__iter__ _get_mesh_and_placement _get_meshes_and_placements_for_list_input "
    "_prepare_data_spec_from_dataloader ProcessMesh.get_rank_by_dim_and_process_id",
    "A shard_dataloader does not know its position, and marks the wrong axis as the one that splits the batch.",
)
LAZY_DIST_MODEL = Hook(When.FIRST_USE, "DistModel.train", "The program needs the values of lazy parameters.")
CPU_RANKS = Hook(
    When.FIRST_USE,
    "GetReshardFunctionList GetDefaultPlace",
    "In C++: operators on a CPU lack some reshards, and crash on a rank outside their mesh.",
)
TO_STATIC = Hook(
    When.FIRST_USE,
    "_g_reshard_func_list apply_partition_pass apply_dist2dense_pass remove_other_rank_op_pass "
    "ProcessGroup.instantiate get_world_process_group ProgramHelper.init_pir DistModel.__init__ "
    "DistModel.train DistModel.eval DistModel.predict DistModel.__call__ DistModel.set_state_dict "
    "DistModel._build_distributed_state_dict Engine._parallel_pir Value._is_initialized "
    "_complete_op_dist_attr cf_yield remove_unuseful_comm_op_pass",
    "dist.to_static fails on CPU ranks, on uneven shards, and on state in another layout.",
)

FUNCTIONS = Hook(
    When.INSTALL,
    "shard_tensor reshard dtensor_from_fn dtensor_from_local dtensor_to_local unshard_dtensor local_map",
    "Programs that are written for paddle.distributed get our functions.",
)
LOAD_STATE_DICT = Hook(When.INSTALL, "load_state_dict", "Each rank reads only its boxes, from any format.")

LOWERING = Hook(When.CALL, "_g_reshard_func_list", "static.run turns every reshard into a step.")
PROGRAM_ORDER = Hook(When.CALL, "FLAGS_new_executor_sequential_run", "static.run keeps its steps in order.")
STATE_CREATION = Hook(When.CALL, "_add_accumulator _create_master_weight", "They allocate whole tensors.")

LAZY_FILL = Hook(When.OBJECT, "_init_func", "initialize() must fill one shard, or keep an assigned value.")
STALE_OPTIMIZER = Hook(When.OBJECT, "_grad_ivar", "An optimizer of a replaced parameter would train nothing.")

TABLE = {name: row for name, row in globals().items() if isinstance(row, Hook)}
_enabled: list[Hook] = []
awaits_first_use = True


def turn_off() -> None:
    """Until install(): no later call counts as the first."""
    global awaits_first_use
    awaits_first_use = False
    disable_all()


def enable_all(kinds: tuple[When, ...] = (When.NEED, When.FIRST_USE, When.INSTALL)) -> None:
    """Every hook of these kinds, or none if one fails."""
    global awaits_first_use
    count = len(_enabled)
    try:
        for hook in TABLE.values():
            if hook.when in kinds:
                hook.enable()
    except BaseException:
        disable_all(keep=count)
        raise
    awaits_first_use = False


def disable_all(keep: int = 0) -> None:
    """In reverse, since one hook may wrap what another put in place."""
    for hook in reversed(_enabled[keep:]):
        if hook.patcher is not None and not hook.users:
            hook.patcher.close()
            hook.patcher = None
            _enabled.remove(hook)
