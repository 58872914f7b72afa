"""Plots of arrays and progress bars."""
