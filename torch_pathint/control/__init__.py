"""Optimal control: the cost-to-go, learned policies, and model-predictive control."""
