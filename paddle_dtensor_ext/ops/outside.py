"""On a rank outside the mesh, Paddle works out a result's shape and nodes without data. These are its exceptions."""

from collections.abc import Sequence

from ..layout.rules import Operand, Plan, catalog
from ..runtime import version

# Without data these crash, raise, or give a wrong shape, in the forward or in the backward.
_NEED_DATA = catalog.names("""
affine_grid as_strided cumsum einsum equal_all fused_dot_product_attention fused_gemm_epilogue fused_rms_norm_quant
instance_norm matrix_rank segment_pool send_u_recv slogdet tensor_unfold unique unique_consecutive
""")
# These crash on a dense operand beside those without data.
TAKE_NO_DENSE = catalog.names("index_put index_put_")
_INDEXING = catalog.names("_getitem_dygraph _setitem_dygraph __getitem__ __setitem__")
_PRODUCTS = catalog.names("matmul __matmul__ __rmatmul__")


def needs_filler(name: str, plan: Plan | None, operands: Sequence[Operand]) -> bool:
    """Whether such a rank must run the kernel on filler, of the size of the first rank's pieces."""
    if any(0 in x.shape for x in operands):  # concat, split and the losses would crash
        return True
    if name in _INDEXING:
        return plan is None or len(operands) > 1
    if name == "rms_norm":
        return version.NUMBERS < (3, 3)  # where it is the name of fused_rms_norm_quant
    if name in TAKE_NO_DENSE:
        return any(x.dtype == bool and x.ndim > 1 for x in operands[1:])
    if name == "flatten":
        return operands[0].ndim == 0
    return name in _NEED_DATA or (name in _PRODUCTS and any(x.ndim == 1 for x in operands))
