"""Deterministic methods: the Gaussian approximation and the Kalman smoother."""
