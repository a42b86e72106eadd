"""All of static mode. `run` is the public part; `api` calls the rest while a program is being built.

In a program:

- `dtensor_from_fn` makes its shard anew on each run, with the random values that dygraph mode would give.
  `dtensor_from_callback`, and `shard_tensor` of an array, make theirs once, when the program is built.
- `shard_tensor` changes a new parameter or feed in place. The startup program makes only a parameter's shard if its
  initializer is a constant, uniform, normal or truncated normal one.
- `local_map` runs its function once, when the program is built, and keeps the ops. A rank outside the mesh runs it
  too, and takes the pieces to be even unless it is given `out_shapes`.
- `build_distributed_tensor`, `set_value`, `materialize` and `checkpoint` act at once, on concrete tensors. So do
  `full_tensor`, `reshard`, `dtensor_to_local` and `dtensor_from_local` when they are given one.
- A dynamic dim can be sharded. Each move of it then first exchanges the sizes.
"""

from .running import run

__all__ = ["run"]
