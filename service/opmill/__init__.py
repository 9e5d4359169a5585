"""An HTTP inference service for tensor pipelines and ONNX models."""

__version__ = "0.1.0"
