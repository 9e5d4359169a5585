"""The engine as a library: graphs, plans and kernels on MLX. It knows nothing of HTTP.

`dtypes`, `errors`, `limits` and `tensors` can be imported without loading MLX.
"""
