"""PyTriton answering Relu."""

import signal
import sys
from typing import Any

import numpy as np
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig


def relu(requests: list[Any]) -> list[dict[str, Any]]:
    return [{"output": np.maximum(request["x"], 0)} for request in requests]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    config = TritonConfig(
        http_address="127.0.0.1",
        http_port=int(sys.argv[-1]),
        allow_grpc=False,
        allow_metrics=False,
    )
    with Triton(config=config, workspace="workspace") as triton:
        triton.bind(
            model_name="relu",
            infer_func=relu,
            inputs=[Tensor(name="x", dtype=np.float32, shape=(1, -1))],
            outputs=[Tensor(name="output", dtype=np.float32, shape=(1, -1))],
            config=ModelConfig(batching=False),
        )
        triton.serve()
