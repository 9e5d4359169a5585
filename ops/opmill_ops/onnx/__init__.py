"""The ONNX front door: a file becomes a Graph, with opset versions settled on the way."""
