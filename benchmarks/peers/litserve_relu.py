"""LitServe answering Relu in the encoding that it was asked in."""

import sys
from typing import Any

import litserve
import numpy as np

from benchmarks.bodies import read_tensor, write_tensor


class ReluAPI(litserve.LitAPI):
    def predict(self, x: Any) -> dict[str, Any]:
        tensor = x["inputs"]["x"]
        output = np.maximum(read_tensor(tensor), 0)
        encoding = "base64" if "base64" in tensor else "json"
        return {"outputs": {"output": write_tensor(output, encoding)}}


if __name__ == "__main__":
    server = litserve.LitServer(ReluAPI(), accelerator="cpu", timeout=False)
    server.run("127.0.0.1", int(sys.argv[-1]), log_level="warning", generate_client_file=False)
