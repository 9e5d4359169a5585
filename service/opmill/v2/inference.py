"""From an inference request to the engine's run, and from its result to the reply."""

import math
import struct
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import orjson

from opmill.codec import decode_bytes, decode_data, encode_data
from opmill.engine.messages import RunRequest, RunResult
from opmill.settings import Settings
from opmill.v2.schemas import (
    InferInput,
    InferParameters,
    InferRequest,
    InputParameters,
    OutputParameters,
)
from opmill.v2.signature import ANY, DATATYPES, Signature, Slot, find_slot
from opmill.web.replies import reply_size
from opmill.web.runs import in_input
from opmill_ops.dtypes import DTYPES, parse_dtype
from opmill_ops.errors import Invalid, LimitExceeded, OpmillError, Unreadable, quote
from opmill_ops.limits import Limits
from opmill_ops.tensors import HostArray

HEADER_LENGTH = "Inference-Header-Content-Length"
# Each is a Python string, which costs a hundred times as much as an element of a tensor.
MAX_CLASSES = 1 << 20
_CLASS_BYTES = 100

_PLAIN_INPUT = InputParameters.model_validate({})
_PLAIN_OUTPUT = OutputParameters.model_validate({})
_PLAIN_REQUEST = InferParameters.model_validate({})


class Wanted(NamedTuple):
    """How one output is to be sent."""

    slot: Slot
    is_binary: bool
    classes: int = 0


class Inference(NamedTuple):
    run: RunRequest
    wanted: list[Wanted]
    id: str | None
    is_batched: bool


def describe_raw(signature: Signature, size: int) -> InferRequest:
    """The request that a body of nothing but one tensor's bytes stands for."""
    if len(signature.inputs) != 1:
        raise Invalid(f"With {HEADER_LENGTH} 0, the model must have one input.")
    (slot,) = signature.inputs.values()
    shape = [1, *slot.shape[1:]] if signature.is_batched else list(slot.shape)
    if shape.count(ANY) > 1 or slot.port.dtype is None:
        raise Invalid(f"With {HEADER_LENGTH} 0, the input may have one axis of open length.")
    if ANY in shape:
        shape[shape.index(ANY)] = size // (slot.port.dtype.itemsize * -math.prod(shape) or 1)
    described = slot.describe() | {"shape": shape, "parameters": {"binary_data_size": size}}
    request = {"inputs": [described], "parameters": {"binary_data_output": True}}
    return InferRequest.model_validate(request)


def decode_request(
    spec: InferRequest, binary: memoryview, signature: Signature, limits: Limits
) -> Inference:
    """`binary` is what follows the JSON. The arrays share its memory."""
    options, model = spec.parameters or _PLAIN_REQUEST, signature.model
    inputs = _decode_inputs(spec, binary, signature, limits)
    signature.check_batch(inputs)
    wanted = _wanted_outputs(spec, signature, options.binary_data_output)
    names = [each.slot.port.name for each in wanted]
    _check_distinct(names, "output")
    run = RunRequest(
        inputs,
        model=model.name,
        version=model.version,
        follows_newest=model.follows_newest,
        # Asking for all of them in any order is one program, and so can share batches.
        outputs=sorted(names) if len(names) < len(signature.outputs) else None,
        device=options.device,
        seed=options.seed,
    )
    return Inference(run, wanted, spec.id, signature.is_batched)


def encoding_cost(inference: Inference, result: RunResult, settings: Settings) -> int:
    """For `Context.offload`. Refuses a reply that would be too large."""
    size = cost = 0
    for slot, is_binary, classes in inference.wanted:
        value = result.outputs[slot.port.name]
        if not isinstance(value, np.ndarray) or value.dtype not in DATATYPES:
            raise Invalid(
                f"This protocol has no type for the output {quote(slot.port.name)}. Ask for the "
                "other outputs, or use /v1."
            )
        if classes:
            cost += value.size * _CLASS_BYTES
        else:
            size += reply_size([value], "base64" if is_binary else "json", settings, size)
    return size + cost


def encode_reply(inference: Inference, result: RunResult) -> list[bytes | memoryview]:
    """The JSON, and then the bytes of each binary output."""
    outputs: list[dict[str, Any]] = []
    blocks: list[bytes | memoryview] = []
    for slot, is_binary, classes in inference.wanted:
        value = result.outputs[slot.port.name]
        assert isinstance(value, np.ndarray)
        array = slot.to_client(value)
        if classes:
            array = _classify(array, classes, inference.is_batched, slot.labels)
        datatype = DATATYPES.get(array.dtype, "BYTES")
        output: dict[str, Any] = {"name": slot.port.name, "datatype": datatype}
        output["shape"] = array.shape
        if is_binary:
            blocks.append(_as_bytes(array.ravel()))
            output["parameters"] = {"binary_data_size": len(blocks[-1])}
        else:
            output["data"] = _as_json(array.ravel())
        outputs.append(output)
    reply = {"model_name": inference.run.model, "model_version": str(result.version)}
    if inference.id is not None:
        reply["id"] = inference.id
    return [orjson.dumps({**reply, "outputs": outputs}), *blocks]


def _decode_inputs(
    spec: InferRequest, binary: memoryview, signature: Signature, limits: Limits
) -> dict[str, HostArray]:
    _check_distinct([tensor.name for tensor in spec.inputs], "input")
    sizes = [(tensor.parameters or _PLAIN_INPUT).binary_data_size for tensor in spec.inputs]
    if (total := sum(filter(None, sizes))) != len(binary):
        raise Unreadable(
            f"The inputs' binary_data_size comes to {total:,}, but {len(binary):,} bytes follow "
            f"the JSON. {HEADER_LENGTH} must be the JSON's length."
        )
    inputs = {}
    for tensor, size in zip(spec.inputs, sizes, strict=True):
        slot = find_slot(signature.inputs, tensor.name, "input")
        raw, binary = (None, binary) if size is None else (binary[:size], binary[size:])
        try:
            inputs[tensor.name] = slot.to_model(_decode_tensor(tensor, raw, limits))
        except OpmillError as error:
            raise in_input(error, tensor.name) from None
    return inputs


def _decode_tensor(tensor: InferInput, raw: memoryview | None, limits: Limits) -> HostArray:
    _refuse_shared_memory(tensor.parameters or _PLAIN_INPUT)
    if tensor.datatype == "BYTES":
        raise Invalid("opmill's models take numbers, not BYTES.")
    if (raw is None) == (tensor.data is None):
        raise Invalid('Give it either "data" or the parameter "binary_data_size".')
    dtype = parse_dtype(tensor.datatype)
    if raw is None:
        return decode_data(tensor.data, dtype, tensor.shape, limits)
    return decode_bytes(raw, dtype, tensor.shape, limits)


def _wanted_outputs(spec: InferRequest, signature: Signature, all_binary: bool) -> list[Wanted]:
    wanted = []
    for output in spec.outputs or ():
        options = output.parameters or _PLAIN_OUTPUT
        _refuse_shared_memory(options)
        is_binary = all_binary if options.binary_data is None else options.binary_data
        slot = find_slot(signature.outputs, output.name, "output")
        wanted.append(Wanted(slot, is_binary, options.classification))
    return wanted or [Wanted(slot, all_binary) for slot in signature.outputs.values()]


def _refuse_shared_memory(parameters: InputParameters | OutputParameters) -> None:
    if parameters.shared_memory_region is not None:
        raise Invalid("Shared memory is not supported. Send and receive tensors in the body.")


def _check_distinct(names: list[str], role: str) -> None:
    if len(set(names)) < len(names):
        name = Counter(names).most_common(1)[0][0]
        raise Invalid(f"The request names the {role} {quote(name)} more than once.")


def _classify(scores: HostArray, count: int, is_batched: bool, labels: list[str]) -> HostArray:
    """The highest scores of each item of a batch, or else of the whole tensor, as strings."""
    batch = scores.shape[:is_batched]
    rows = scores.reshape(math.prod(batch), math.prod(scores.shape[len(batch) :]))
    count = min(count, rows.shape[1])
    if len(rows) * count > MAX_CLASSES:
        raise LimitExceeded(f"An output has at most {MAX_CLASSES:,} classes. Ask for fewer.")
    is_float = rows.dtype.kind not in "iub"
    if rows.dtype == DTYPES["bfloat16"]:
        rows = rows.astype(np.float32)
    # Inverting an integer's bits reverses the order without overflowing. NaN sorts last.
    best = np.argsort(-rows if is_float else ~rows, axis=1, kind="stable")[:, :count]
    values = np.take_along_axis(rows, best, axis=1)
    texts = []
    for value, index in zip(values.ravel().tolist(), best.ravel().tolist(), strict=True):
        label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
        texts.append(f"{value:{'f' if is_float else 'd'}}:{index}{label}")
    return np.array(texts, object).reshape(*batch, count)


def _as_bytes(flat: HostArray) -> bytes | memoryview:
    if flat.dtype != object:
        return flat.view(np.uint8).data
    return b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, flat))


def _as_json(flat: HostArray) -> Any:
    if flat.dtype == object:
        return flat.tolist()
    # Triton's clients expect NaN and Infinity bare.
    return orjson.Fragment(orjson.dumps(encode_data(flat)).replace(b'"', b""))
