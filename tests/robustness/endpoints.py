"""Every way to store a few ONNX nodes, and to run them. Each gives the last result, or a refusal.

Pipelines know ops by their ONNX names too, and take their inputs in ONNX's order.
"""

from contextlib import nullcontext

from onnx import helper

from tests.robustness.answers import Refusal
from tests.support import make_model


def node(op_type, *inputs, output="y", **attrs):
    return helper.make_node(op_type, inputs, [output], **attrs)


def steps_of(nodes):
    return [
        {
            "op": node.op_type,
            "inputs": [name or None for name in node.input],
            "attrs": {a.name: helper.get_attribute_value(a) for a in node.attribute},
            "outputs": list(node.output),
        }
        for node in nodes
    ]


def pipeline(service, nodes, inputs):
    return nullcontext({"steps": steps_of(nodes)})


def saved_pipeline(service, nodes, inputs):
    return service.saved(steps_of(nodes), inputs, {})


def saved_constants(service, nodes, inputs):
    return service.saved(steps_of(nodes), {}, inputs)


def onnx_model(service, nodes, inputs):
    return service.uploaded(make_model(nodes, inputs, ["y"]).SerializeToString())


def onnx_constants(service, nodes, inputs):
    return service.uploaded(make_model(nodes, {}, ["y"], inputs).SerializeToString())


def run(service, program, inputs):
    return service.run(program, inputs)


def profile(service, program, inputs):
    return service.run(program | {"profile": True}, inputs)


def batch(service, program, inputs):
    return service.batch(program, [inputs] * 3)[-1]


def stream(service, program, inputs):
    return service.stream(_as_steps(program, inputs), inputs)


def model_step(service, program, inputs):
    return service.run(_as_steps(program, inputs), inputs)


def v2_json(service, program, inputs):
    return service.infer(program, inputs, binary=False)


def v2_binary(service, program, inputs):
    return service.infer(program, inputs, binary=True)


def _as_steps(program, inputs):
    if "steps" in program:
        return program
    step = {"op": "model", "inputs": [*inputs], "attrs": {"name": program["model"]}}
    options = {name: value for name, value in program.items() if name != "model"}
    return {"steps": [step | {"outputs": ["y"]}]} | options


PIPELINE_FORMS = (pipeline, saved_pipeline, saved_constants)
ONNX_FORMS = (onnx_model, onnx_constants)
FORMS = PIPELINE_FORMS + ONNX_FORMS
V1_CALLS = (run, profile, batch, stream, model_step)
CALLS = (*V1_CALLS, v2_json, v2_binary)


def result_of(answer):
    return answer if isinstance(answer, Refusal) else answer["y"]


def everywhere(service, nodes, inputs, forms=FORMS):
    """The name of each way, with its result."""
    for form in forms:
        with form(service, nodes, inputs) as program:
            if isinstance(program, Refusal):
                yield form.__name__, program
                continue
            sent = {} if form in (saved_constants, onnx_constants) else inputs
            for call in (run, profile, batch, stream) if form is pipeline else CALLS:
                yield f"{form.__name__}, {call.__name__}", result_of(call(service, program, sent))
