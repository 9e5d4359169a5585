"""Every way to send the server a few ONNX nodes. Each returns the last result, or a refusal.

Pipelines know ops by their ONNX names too, and take their inputs in ONNX's order.
"""

import numpy as np
from onnx import helper

from opmill_ops.dtypes import parse_dtype
from tests.robustness.answers import Refusal
from tests.support import make_model

_DATATYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64"}


def node(op_type, *inputs, output="y", **attrs):
    return helper.make_node(op_type, inputs, [output], **attrs)


def _steps(nodes):
    return [
        {
            "op": node.op_type,
            "inputs": [name or None for name in node.input],
            "attrs": {a.name: helper.get_attribute_value(a) for a in node.attribute},
            "outputs": list(node.output),
        }
        for node in nodes
    ]


def _file(nodes, inputs, constants=None):
    return make_model(nodes, inputs, ["y"], constants).SerializeToString()


def _result(answer):
    return answer if isinstance(answer, Refusal) else answer["y"]


def _stored(model, run):
    with model as program:
        return _result(program if isinstance(program, Refusal) else run(program))


def run(service, nodes, inputs):
    return _result(service.run({"steps": _steps(nodes)}, inputs))


def profile(service, nodes, inputs):
    return _result(service.run({"steps": _steps(nodes), "profile": True}, inputs))


def batch(service, nodes, inputs):
    return _result(service.batch({"steps": _steps(nodes)}, [inputs] * 3)[-1])


def stream(service, nodes, inputs):
    return _result(service.stream({"steps": _steps(nodes)}, inputs))


def saved_pipeline(service, nodes, inputs):
    return _stored(service.saved(_steps(nodes), inputs, {}), lambda m: service.run(m, inputs))


def saved_constants(service, nodes, inputs):
    return _stored(service.saved(_steps(nodes), {}, inputs), lambda m: service.run(m, {}))


def onnx_model(service, nodes, inputs):
    return _stored(service.uploaded(_file(nodes, inputs)), lambda m: service.run(m, inputs))


def onnx_constants(service, nodes, inputs):
    return _stored(service.uploaded(_file(nodes, {}, inputs)), lambda m: service.run(m, {}))


def onnx_batch(service, nodes, inputs):
    model = service.uploaded(_file(nodes, inputs))
    return _stored(model, lambda m: service.batch(m, [inputs] * 3)[-1])


def model_step(service, nodes, inputs):
    def call(model):
        step = {"op": "model", "inputs": [*inputs], "attrs": {"name": model["model"]}}
        return service.run({"steps": [step | {"outputs": ["y"]}]}, inputs)

    return _stored(service.uploaded(_file(nodes, inputs)), call)


def v2(service, nodes, inputs):
    def infer(model):
        tensors = [
            {
                "name": name,
                "datatype": _DATATYPES.get(array.dtype.name, array.dtype.name.upper()),
                "shape": array.shape,
                "data": array.reshape(-1).tolist(),
            }
            for name, array in inputs.items()
        ]
        (reply,) = service.send("POST", f"/v2/models/{model['model']}/infer", {"inputs": tensors})
        if "code" in reply:
            return Refusal(**reply)
        (y,) = reply["outputs"]
        return {"y": np.array(y["data"], parse_dtype(y["datatype"])).reshape(y["shape"])}

    return _stored(service.uploaded(_file(nodes, inputs)), infer)


PIPELINE_ENDPOINTS = [run, profile, batch, stream, saved_pipeline, saved_constants]
ONNX_ENDPOINTS = [onnx_model, onnx_constants, onnx_batch, model_step, v2]
ENDPOINTS = PIPELINE_ENDPOINTS + ONNX_ENDPOINTS
