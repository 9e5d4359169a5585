"""Small models, and ways to drive the engine's facade with them."""

import asyncio
import time

import numpy as np
from onnx import ModelProto, TensorProto, external_data_helper, helper, numpy_helper

from opmill.engine.messages import Declared, RunRequest, SavedPipeline
from opmill_ops.options import ModelOptions
from opmill_ops.steps import Step

ONE = np.ones(1, np.float32)


def onnx_model(nodes, initializers=()):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"]) for name in "xy")
    graph = helper.make_graph(nodes, "test", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def adder(amount, size=1):
    """y = x + amount"""
    weight = numpy_helper.from_array(np.full(size, amount, np.float32), "w")
    return onnx_model([helper.make_node("Add", ["x", "w"], ["y"])], [weight]).SerializeToString()


def external_adder(amount):
    """The model, and its one external-data file."""
    model = ModelProto.FromString(adder(amount))
    weight = model.graph.initializer[0]
    data = weight.raw_data
    external_data_helper.set_external_data(weight, "weights/w.bin")
    weight.ClearField("raw_data")
    return model.SerializeToString(), {"weights/w.bin": data}


def endless_loop():
    def scalar(name, dtype):
        return helper.make_tensor_value_info(name, dtype, [])

    carried, carried_on = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in "ab")
    body = helper.make_graph(
        [helper.make_node("Identity", ["go"], ["go_on"]), helper.make_node("Neg", ["a"], ["b"])],
        "body",
        [scalar("turn", TensorProto.INT64), scalar("go", TensorProto.BOOL), carried],
        [scalar("go_on", TensorProto.BOOL), carried_on],
    )
    loop = helper.make_node("Loop", ["", "true", "x"], ["y"], body=body)
    return onnx_model([loop], [numpy_helper.from_array(np.array(True), "true")]).SerializeToString()


def steps(*items):
    return [Step.model_validate(item) for item in items]


def pipeline(x, *items, **options):
    return RunRequest({"x": np.asarray(x, np.float32)}, steps(*items), **options)


def call(name, version=None):
    return {"op": "model", "attrs": {"name": name, "version": version}}


async def upload(engine, name, model, files=()):
    async with engine.stage(name) as staged:
        for part, content in {None: model, **dict(files)}.items():
            staged.begin(part)
            staged.write(content)
        return await engine.commit(staged, ModelOptions())


async def save(engine, name, *items, **constants):
    inputs = [Declared("x", np.dtype("float32"), ("n",))]
    saved = SavedPipeline(inputs, steps(*items), constants)
    return await engine.save_pipeline(name, saved, ModelOptions())


async def answer(engine, name, version=None):
    """The model's first output value for x = [1]."""
    result = await engine.run(RunRequest({"x": ONE}, model=name, version=version))
    return next(iter(result.outputs.values()))[0]


async def until(engine, condition, seconds=30):
    """Wait for the engine's statistics to meet `condition`."""
    deadline = time.monotonic() + seconds
    while not condition(statistics := await engine.statistics()):
        assert time.monotonic() < deadline, statistics
        await asyncio.sleep(0.01)
    return statistics
