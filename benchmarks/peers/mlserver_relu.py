"""MLServer answering Relu in its front-end process, which is its fastest setting for that."""

import sys

import numpy as np
import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class Relu(MLModel):
    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        output = np.maximum(NumpyCodec.decode_input(payload.inputs[0]), 0)
        encoded = NumpyCodec.encode_output("output", output)
        return InferenceResponse(model_name=self.name, outputs=[encoded])


async def serve(port: int) -> None:
    settings = Settings(
        host="127.0.0.1",
        http_port=port,
        grpc_port=0,
        metrics_endpoint=None,
        parallel_workers=0,
        debug=False,
    )
    await MLServer(settings).start([ModelSettings(name="relu", implementation=Relu)])


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[-1])))
