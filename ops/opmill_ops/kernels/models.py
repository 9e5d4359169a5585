"""Call a stored model from a pipeline."""

from opmill_ops.batching import Rows
from opmill_ops.errors import Invalid, quote
from opmill_ops.graph import Port
from opmill_ops.op import op
from opmill_ops.params import Anything, Body, Positive
from opmill_ops.values import Narrow, Value, arrays_in, dtype_of


@op(forwards=True)
def model(
    *inputs: Anything, name: str, version: Positive | None = None, body: Body | None = None
) -> tuple[Value, ...]:
    """Run a stored model, its newest version by default. Inputs and results are in its order.

    Without `inputs`, a model that has several takes the values with their names.
    """
    assert body is not None
    for port, value in zip(body.graph.inputs, inputs, strict=False):
        _check(port, value.first() if isinstance(value, Rows) else value, name)
    return tuple(body(*inputs))


def _check(port: Port, value: Value, name: str) -> None:
    if value is None and port.optional:
        return
    arrays = arrays_in([value])
    if value is None or isinstance(value, list) != (port.kind == "sequence"):
        problem = f"must be a {port.kind}"
    elif arrays:
        dtype = dtype_of(value if isinstance(value, Narrow) else arrays[0])
        problem = port.mismatch(dtype, arrays[0].shape)
    else:
        return
    if problem:
        raise Invalid(f"Input {quote(port.name)} of model {quote(name)} {problem}.", "wrong_input")
