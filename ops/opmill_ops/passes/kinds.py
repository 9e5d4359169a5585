"""Groups of ops that several passes treat alike."""

from opmill_ops.registry import ALL_OPS


def names(ops: str) -> frozenset[str]:
    """The ops in a list with spaces, each of which must exist."""
    return frozenset(ALL_OPS[name].name for name in ops.split())


# Each element depends on the same element of the broadcast inputs, and has their dtype.
BOUNDED_ELEMENTWISE = names(
    "add sub mul neg abs maximum minimum clip clip_v6 relu leaky_relu prelu elu selu celu gelu "
    "silu mish sigmoid hard_sigmoid hard_swish softplus tanh erf"
)
# The same, but a half's range is too small for what these may give or take.
ELEMENTWISE = BOUNDED_ELEMENTWISE | names("div sqrt reciprocal exp log add_n")
# The results are elements of the first input, or of all for `concat`.
MOVEMENT = names(
    "identity reshape flatten squeeze unsqueeze transpose swap_axes expand slice split concat "
    "tile gather depth_to_space space_to_depth"
)
