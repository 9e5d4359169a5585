"""Published models, uploaded over HTTP, against ONNX Runtime."""

from opmill.client import Client
from tests.models.agreement import FLOAT_TOLERANCE, assert_agrees
from tests.models.zoo import ZOO, onnx_runtime
from tests.service.server import running_server

# MiniLM's are (batch, length). A size that comes again runs from a compiled plan.
SIZES = {
    "minilm": [(1, 9), (3, 24), (8, 17), (2, 128), (1, 256), (3, 24), (3, 24)],
    "resnet50": [(1,), (2,), (3,), (1,), (1,)],
}


def test_they_agree_before_and_after_a_restart(tmp_path):
    references = {name: onnx_runtime(ZOO[name].path) for name in SIZES}

    def compare(client, name, sizes):
        for seed, size in enumerate(sizes):
            inputs = ZOO[name].inputs(size, seed)
            result, expected = client.run(name, inputs), references[name](inputs)
            assert (result.version, result.keys()) == (1, expected.keys())
            assert_agrees(result, expected, FLOAT_TOLERANCE, f"in {name} at {size}")

    with running_server(tmp_path) as server, Client(server.url) as client:
        for name, sizes in SIZES.items():
            client.push(name, ZOO[name].path)
            compare(client, name, sizes)
    with (
        running_server(tmp_path) as server,
        Client(server.url, encoding="json") as client,
    ):
        for name, sizes in SIZES.items():
            compare(client, name, sizes[:2])
