"""Run the outline of a plan, for the sake of the kernels that this leaves on disk."""

import pickle
from functools import lru_cache

import numpy as np

from opmill_ops.backend import mx
from opmill_ops.device import Device
from opmill_ops.limits import Limits
from opmill_ops.outline import Outline
from opmill_ops.plan import Plan
from opmill_ops.trace import Run
from opmill_ops.values import evaluate

# Most outlines in a row are of one graph.
_load_graph = lru_cache(maxsize=1)(pickle.loads)


def rehearse(outline: Outline, limits: Limits, device: Device) -> None:
    graph, known = _load_graph(outline.graph), pickle.loads(outline.known)
    inputs, key = pickle.loads(outline.inputs)
    run = Run(limits, device == "gpu", root=graph, batch_size=outline.batch_size, key=key)
    run.host_inputs = dict.fromkeys(outline.hosted, np.zeros(1, np.int64))
    scope, names = inputs | known, set(known)
    Plan(graph, outline.start, scope, names).compile(scope, names, run, fused=run.on_gpu)
    evaluate([*scope.values(), run.key, *(fault.failed for fault in run.faults)])
    mx.clear_cache()
