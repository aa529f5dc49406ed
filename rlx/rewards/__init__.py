"""Graders, and the adapters that turn a user's functions into reward components."""

from rlx.rewards.numbers import numeric_match

__all__ = ["numeric_match"]
