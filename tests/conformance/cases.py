"""ONNX's node tests, built once for a process."""

from functools import cache

from opmill_ops import conformance
from tests.support import DEVICE

cases = cache(conformance.load_cases)


def passing_cases():
    listed = conformance.known_failures().keys() | conformance.possible_failures(DEVICE)
    return [case for case in cases() if case.name not in listed]


def shard_of(items, shard, count):
    """Neighbours stay together, so that workers don't compile the same GPU kernels."""
    return items[len(items) * shard // count : len(items) * (shard + 1) // count]
