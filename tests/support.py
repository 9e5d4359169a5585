"""Run pipelines and small ONNX models in this process, on the default device."""

import os
from concurrent.futures import Future
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from opmill_ops.device import resolve_device
from opmill_ops.errors import OpmillError
from opmill_ops.graph import Port
from opmill_ops.limits import Limits
from opmill_ops.model import prepare
from opmill_ops.onnx.importer import import_model
from opmill_ops.options import ModelOptions
from opmill_ops.pipeline import build_pipeline
from opmill_ops.runner import Job, Runner
from opmill_ops.steps import Step

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

DEVICE = resolve_device("auto")
LIMITS = Limits()


def never_built(outline):
    """A builder that leaves plans unfused, since CUDA takes seconds over each fused kernel."""
    return Future()


RUNNERS = {False: Runner(LIMITS, builder=never_built), True: Runner(LIMITS, compile_at_once=True)}


def pipeline_graph(names, steps, outputs=None, **options):
    steps = [Step.model_validate(step) for step in steps]
    return build_pipeline([Port(name) for name in names], steps, outputs, limits=LIMITS, **options)


def run_graph(graph, inputs, *, compiled=False, device=DEVICE, seed=None):
    """The outputs by name."""
    return RUNNERS[compiled].run(Job(graph, inputs, device, seed)).outputs


def run_batch(graph, requests, device=DEVICE):
    """A Result or an OpmillError for each request, from a batch where the graph allows one."""
    runner = RUNNERS[False]
    for result in runner.launch([Job(graph, requests[0], device)]).finish():
        assert not isinstance(result, OpmillError), f"the first request must be good: {result}"
    return runner.launch([Job(graph, inputs, device) for inputs in requests]).finish()


def run_pipeline(inputs, steps, outputs=None, **options):
    return run_graph(pipeline_graph(inputs, steps, outputs), inputs, **options)


def run_op(name, *tensors, compiled=False, device=DEVICE, **attrs):
    """One step's first result. A Python number is passed as a number, and None is left out."""
    inline = (bool, int, float, type(None))
    inputs = {f"x{i}": tensor for i, tensor in enumerate(tensors) if type(tensor) not in inline}
    sources = [t if type(t) in inline else f"x{i}" for i, t in enumerate(tensors)]
    step = {"op": name, "inputs": sources, "attrs": attrs}
    return run_pipeline(inputs, [step], compiled=compiled, device=device)["output"]


def make_model(nodes, inputs, outputs, constants=None, opset=23, functions=()):
    """`inputs` and `constants` are arrays by name; `outputs` are names."""
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (constants or {}).items()],
    )
    domains = {"": opset, "com.microsoft": 1} | {function.domain: 1 for function in functions}
    opsets = [helper.make_opsetid(domain, version) for domain, version in domains.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)


def model_graph(model, *, optimized=True):
    graph = import_model(model, Path("no-such-folder"), LIMITS)
    return prepare(graph, ModelOptions(), RUNNERS[False]).graph if optimized else graph


def run_model(model, inputs, *, optimized=True, **options):
    """The outputs in order."""
    return list(run_graph(model_graph(model, optimized=optimized), inputs, **options).values())


def run_onnxruntime(model, inputs):
    """The oracle's outputs in order, for a ModelProto or a path."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = model if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options).run(None, inputs)
