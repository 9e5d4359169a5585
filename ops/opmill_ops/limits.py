"""Bounds on the programs that clients send. Each field is the setting of the same name."""

from dataclasses import dataclass

from opmill_ops.errors import LimitExceeded


@dataclass(frozen=True)
class Limits:
    max_rank: int = 16
    max_steps: int = 10_000
    max_nodes: int = 200_000
    max_run_bytes: int = 8 << 30
    max_plans: int = 512

    def check(self, limit: str, needed: int, what: str) -> None:
        """Refuse `needed` if it is past `limit`; `what` has a `{}` for the figure."""
        if needed > (allowed := getattr(self, limit)):
            raise LimitExceeded(
                f"{what.format(f'{needed:,}')}, and {limit} is {allowed:,}.", limit=limit
            )
