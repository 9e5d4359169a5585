"""LitServe over a headline network in PyTorch."""

import argparse
from typing import Any

import litserve
import numpy as np
from fastapi import Request

from benchmarks.bodies import read_tensor, write_tensor
from benchmarks.networks import Network
from opmill_ops.tensors import HostArray
from tests.models.zoo import Arrays


class NetworkAPI(litserve.LitAPI):
    def __init__(self, network: Network, choice: str, batch: int, timeout: float) -> None:
        super().__init__(max_batch_size=batch, batch_timeout=timeout)
        self.network, self.choice = network, choice

    def setup(self, device: str) -> None:
        from benchmarks.peers.pytorch import eager

        self.forward = eager(self.network, self.choice)
        # cuDNN and cuBLAS pick kernels for each new batch size, which would stall the first rounds.
        for size in range(1, self.max_batch_size + 1):
            self.forward(self.network.inputs(size))

    def decode_request(self, request: Request) -> Arrays:
        # LitServe takes this annotation to mean parsed JSON, with no validation.
        return {name: read_tensor(tensor) for name, tensor in request["inputs"].items()}

    def batch(self, inputs: list[Arrays]) -> Arrays:
        """Join the rows, padding shorter ones with zeros, which their masks then hide."""
        joined = {}
        for name, first in inputs[0].items():
            rows = [request[name][0] for request in inputs]
            joined[name] = np.zeros((len(rows), max(map(len, rows)), *first.shape[2:]), first.dtype)
            for target, row in zip(joined[name], rows, strict=True):
                target[: len(row)] = row
        return joined

    def predict(self, x: Arrays) -> HostArray:
        return self.forward(x)

    def encode_response(self, output: HostArray) -> dict[str, Any]:
        encoding = "json" if self.network.reads_text else "base64"
        return {"outputs": {"output": write_tensor(output.reshape(1, -1), encoding)}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--network", "--exporter", "--device"):
        parser.add_argument(name)
    for name in ("--tiny", "--batch", "--timeout-ms", "--workers", "--servers", "--port"):
        parser.add_argument(name, type=int)
    given = parser.parse_args()
    network = Network(given.network, given.exporter, bool(given.tiny))
    api = NetworkAPI(network, given.device, given.batch, given.timeout_ms / 1000)
    # `setup` picks the device, so LitServe only counts the workers.
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=given.workers)
    server.run(
        "127.0.0.1", given.port, given.servers, log_level="warning", generate_client_file=False
    )


if __name__ == "__main__":
    main()
