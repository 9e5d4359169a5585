"""Tensors on the wire. Needs neither MLX nor the server, so clients can use it too."""

from opmill.codec.decode import Tensor, decode_bytes, decode_data, decode_tensor, decode_value
from opmill.codec.document import read_json, reading_cost
from opmill.codec.encode import Encoding, encode_data, encode_value, encoded_size

__all__ = [
    "Encoding",
    "Tensor",
    "decode_bytes",
    "decode_data",
    "decode_tensor",
    "decode_value",
    "encode_data",
    "encode_value",
    "encoded_size",
    "read_json",
    "reading_cost",
]
