"""Sampling methods: plain simulation and sequential Monte Carlo."""
