"""The Open Inference Protocol and Triton's extensions to it, apart from their routes."""
