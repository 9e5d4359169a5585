"""From a stored version's files to a model that can run."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from opmill.engine.messages import Declared, Device
from opmill.engine.wire import Description, Program
from opmill.store.catalog import Revision, folder_stamp, reading
from opmill.store.manifest import PIPELINE_FILE, Reference, read_manifest
from opmill.store.pipelines import read_pipeline
from opmill_ops.errors import Invalid, OpmillError
from opmill_ops.graph import Graph, Port
from opmill_ops.limits import Limits
from opmill_ops.model import Model, prepare
from opmill_ops.onnx.importer import import_onnx
from opmill_ops.options import ModelOptions
from opmill_ops.pipeline import build_pipeline
from opmill_ops.plans import Builder
from opmill_ops.runner import Job, Launch, Runner


@dataclass(eq=False)
class Loaded:
    revision: Revision
    model: Model
    description: Description
    nbytes: int
    """Its own weights, without those of the models that it calls."""
    needs: Sequence["Loaded"]
    used: float = field(default_factory=time.monotonic)
    follows_newest: bool = False
    """It was the newest version when it was loaded, so nobody asked for it by number."""
    evicted: bool = False

    def is_reached_into(self, program: Program) -> bool:
        """Whether the program names inner values, which passes may have merged or changed."""
        inputs, outputs, _ = self.description
        if program.gradients:
            of, wrt = program.gradients
            if of not in outputs or any(name not in inputs for name in wrt):
                return True
        return any(name not in outputs for name in program.outputs or ())


class TrialRunner(Runner):
    """For the runs that loading and warming up make. What should last of them is the compiled
    kernels, which all threads share; their plans would only keep weights alive."""

    def __init__(self, limits: Limits, builder: Builder | None) -> None:
        super().__init__(limits, compile_at_once=True, builder=builder)
        self._graphs: set[Graph] = set()

    def launch(self, jobs: Sequence[Job]) -> Launch:
        self._graphs.update(job.graph for job in jobs)
        return super().launch(jobs)

    def forget_all(self) -> None:
        while self._graphs:
            self.forget(self._graphs.pop())


def load(revision: Revision, needs: Sequence[Loaded], runner: Runner, device: Device) -> Loaded:
    with reading(revision.name):
        try:
            model = _prepare(revision, needs, runner, device)
        except (OpmillError, OSError):
            _check_unchanged(revision)
            raise
        _check_unchanged(revision)
    graph = model.graph
    description = Description(_declare(graph.inputs), _declare(graph.outputs), model.describe())
    called = sum(need.model.graph.nbytes for need in set(needs))
    return Loaded(revision, model, description, max(0, graph.nbytes - called), needs)


def finder(calls: Sequence[Reference], models: Sequence[Loaded]) -> Callable[..., Graph]:
    """The `models` argument of `build_pipeline`."""
    by_call: Mapping[tuple[str, int | None], Loaded] = dict(zip(calls, models, strict=True))

    def find(name: str, version: int | None) -> Graph:
        if (name, version) not in by_call:
            raise Invalid("A `model` step's `name` is a string, and its `version` an integer.")
        return by_call[name, version].model.graph

    return find


def _prepare(revision: Revision, needs: Sequence[Loaded], runner: Runner, device: Device) -> Model:
    manifest = read_manifest(revision.folder)
    if manifest and revision.version is not None:
        manifest.verify(revision.folder)
    if revision.as_imported:
        return Model(_read_graph(revision, needs, runner.limits), {}, None, None)
    options = ModelOptions.model_validate(manifest.options if manifest else {})
    # With no name for the graph here, each weight is freed as soon as a pass replaces it.
    return prepare(_read_graph(revision, needs, runner.limits), options, runner, device)


def _read_graph(revision: Revision, needs: Sequence[Loaded], limits: Limits) -> Graph:
    if revision.file != PIPELINE_FILE:
        return import_onnx(revision.folder / revision.file, limits)
    saved = read_pipeline(revision.folder)
    return build_pipeline(
        [Port(*port) for port in saved.inputs],
        saved.steps,
        saved.outputs,
        constants=saved.constants,
        models=finder(revision.calls, needs),
        limits=limits,
    )


def _check_unchanged(revision: Revision) -> None:
    """What was read must be what the key stands for."""
    if folder_stamp(revision.folder) != revision.stamp:
        raise FileNotFoundError


def _declare(ports: Sequence[Port]) -> dict[str, Declared]:
    return {p.name: Declared(p.name, p.dtype, p.shape, p.kind, p.optional) for p in ports}
