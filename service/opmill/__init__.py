"""An HTTP inference service for tensor pipelines and ONNX models."""
