"""An op is a function: the decorator that registers one, and what it records."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, create_model

from opmill_ops.signature import OUTPUT_COUNT, AttrParam, TensorParam, read_signature

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


@dataclass(eq=False)
class Op:
    """A kernel and what the engine must know of it. `op` documents the fields."""

    kernel: Callable[..., Any]
    onnx: tuple[str, ...]
    aliases: tuple[str, ...] = ()
    since: int = 1
    until: int = 2**31
    onnx_inputs: tuple[str, ...] | None = None
    pipeline: bool = True
    results: int = 1
    widen: bool | Literal["cpu"] = True
    cpu_for: Collection[str] = ()
    shape_only: bool = False
    forwards: bool = False
    random: bool | str = False
    differentiable: bool = True
    rows: Callable[..., Sequence[int]] | None = None
    quantized: Callable[..., Any] | None = None
    name: str = field(init=False)
    tensors: tuple[TensorParam, ...] = field(init=False)
    attr_params: dict[str, AttrParam] = field(init=False)
    counts_outputs: bool = field(init=False)

    def __post_init__(self) -> None:
        self.name = self.kernel.__name__.rstrip("_")
        self.tensors, self.attr_params = read_signature(self.kernel)
        self.counts_outputs = self.attr_params.pop(OUTPUT_COUNT, None) is not None

    def __repr__(self) -> str:
        return self.name

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.kernel) or ""

    @property
    def family(self) -> str:
        return self.kernel.__module__.rpartition(".")[2]

    @cached_property
    def attrs(self) -> type[BaseModel]:
        """The attributes as a model, for their JSON schema."""
        fields: dict[str, Any] = {
            name: (param.annotation, ... if param.required else param.default)
            for name, param in self.attr_params.items()
            if not param.is_body
        }
        title = self.name.title().replace("_", "") + "Attrs"
        config = ConfigDict(extra="forbid", protected_namespaces=())
        return create_model(title, __config__=config, **fields)

    @cached_property
    def max_results(self) -> float:
        returns = inspect.signature(self.kernel).return_annotation
        results = get_args(returns) if get_origin(returns) is tuple else (returns,)
        return math.inf if ... in results else len(results)

    def param_at(self, position: int) -> TensorParam:
        return self.tensors[min(position, len(self.tensors) - 1)]

    def leaves_gpu(self, dtypes: Sequence[str]) -> bool:
        """Whether a GPU refuses a node with these dtypes, its first input's first."""
        return "float64" in dtypes or (bool(dtypes) and dtypes[0] in self.cpu_for)


# Every op by name; those that pipelines may use; and the versions of each ONNX op.
ALL_OPS: dict[str, Op] = {}
OPS: dict[str, Op] = {}
ONNX_OPS: defaultdict[str, list[Op]] = defaultdict(list)


def op(*onnx: str, **traits: Any) -> Callable[[Kernel], Kernel]:
    """Register a kernel under its own name, less a trailing `_`, and under these ONNX names.

    An op from another domain is written as `com.microsoft.Gelu`. The traits:

    aliases         other names in pipelines
    since, until    the opsets, inclusive, in which the ONNX op has this meaning
    onnx_inputs     names for the ONNX inputs, where ONNX has no schema or other names
    pipeline        False keeps it out of pipelines and the docs
    results         how many results a step gives when it names none
    widen           False leaves halves as they are; "cpu" does so on a GPU only
    cpu_for         dtypes of the first input that a GPU refuses, besides float64
    shape_only      it never reads its inputs' elements, so its result is known in the trace
    forwards        it hands values to its subgraphs, or on, without looking at them
    random          it calls `random_key`: always, or if the attribute of this name is set
    differentiable  False refuses gradients through it
    rows            given the kernel's arguments, the positions of the tensors whose first axis
                    it treats independently, as that of its results; batches then use that axis
    """

    def register(kernel: Kernel) -> Kernel:
        entry = Op(kernel, onnx, **traits)
        if ALL_OPS.setdefault(entry.name, entry) is not entry:
            raise ValueError(f"Two kernels are named {entry.name}.")
        if entry.pipeline:
            OPS[entry.name] = entry
        for name in onnx:
            ONNX_OPS[name].append(entry)
        return kernel

    return register


def op_of(kernel: Callable[..., Any]) -> Op:
    return ALL_OPS[kernel.__name__.rstrip("_")]


def quantized_form(kernel: Callable[..., Any]) -> Callable[[Kernel], Kernel]:
    """Register what runs in `kernel`'s place when its first input is a quantized tensor."""

    def register(form: Kernel) -> Kernel:
        op_of(kernel).quantized = form
        return form

    return register
