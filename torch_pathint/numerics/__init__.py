"""Numerical building blocks that know nothing of a `Problem`."""
