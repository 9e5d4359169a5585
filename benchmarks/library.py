"""opmill's engine as a library, set up as the service does it, for a worker process."""

import atexit
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from opmill.engine.kernel_builder import KernelBuilder
from opmill_ops import device as devices
from opmill_ops.graph import Graph, Port
from opmill_ops.limits import Limits
from opmill_ops.model import prepare
from opmill_ops.onnx.importer import import_onnx
from opmill_ops.options import ModelOptions
from opmill_ops.pipeline import build_pipeline
from opmill_ops.plans import RUNS_BEFORE_FUSING
from opmill_ops.runner import Job, Result, Runner
from opmill_ops.stepping import profile
from opmill_ops.steps import Step
from tests.models.cache import ROOT
from tests.models.zoo import Arrays

T = TypeVar("T")


class Library:
    def __init__(self, name: str, device: str) -> None:
        # A folder of its own, since workers compile kernels at the same time.
        devices.configure(folder := ROOT / "kernels" / name)
        self._device = devices.resolve_device(device)
        self._limits = Limits()
        self._kernels = KernelBuilder(self._limits, "gpu", folder)
        threading.Thread(target=self._kernels.serve, daemon=True).start()
        builder = self._kernels if devices.COMPILES_SLOWLY else None
        self._runner = Runner(self._limits, builder=builder)
        atexit.register(self._runner.close)
        self.load: Callable[..., Graph] = cache(self._load)

    def _load(self, path: Path, **options: Any) -> Graph:
        graph = import_onnx(path, self._limits)
        return prepare(graph, ModelOptions(**options), self._runner).graph

    def warm_up(self, call: Callable[[], T]) -> list[T]:
        """Repeat `call` until its plans are final, waiting for any kernels in the background."""
        results = [call() for _ in range(2 + RUNS_BEFORE_FUSING * devices.COMPILES_SLOWLY)]
        while self._kernels.pending:
            time.sleep(0.01)
        return [*results, call()]

    def pipeline(self, steps: Sequence[Mapping[str, Any]]) -> Graph:
        """Steps on one input, `x`."""
        parsed = [Step.model_validate(step) for step in steps]
        return build_pipeline([Port("x")], parsed, None, limits=self._limits)

    def run(self, graph: Graph, inputs: Arrays) -> Result:
        return self._runner.run(Job(graph, inputs, self._device))

    def first_output(self, graph: Graph, inputs: Arrays) -> Any:
        return self.run(graph, inputs).outputs[graph.outputs[0].name]

    def step_through(self, graph: Graph, inputs: Arrays) -> Result:
        """Run each node on its own, with the values staying on the device."""
        return profile(Job(graph, inputs, self._device), self._limits)[0]

    def describe(self) -> dict[str, Any]:
        return {"used": self._device, **devices.describe_device()}

    def release_memory(self) -> None:
        devices.release_memory()
