"""Pass a value on."""

from opmill_ops.op import op
from opmill_ops.params import Anything
from opmill_ops.values import Value


@op("Identity", forwards=True)
def identity(x: Anything, /) -> Value:
    """Return the input as it is."""
    return x
