"""ONNX's node tests, built once for a process."""

from functools import cache

from opmill_ops import conformance

cases = cache(conformance.load_cases)


def passing_cases():
    return [case for case in cases() if case.name not in conformance.known_failures()]


def shard_of(items, shard, count):
    """Neighbours stay together, so that workers don't compile the same GPU kernels."""
    return items[len(items) * shard // count : len(items) * (shard + 1) // count]
