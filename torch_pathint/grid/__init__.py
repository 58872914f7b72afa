"""The Kolmogorov equations on a mesh, in one to three dimensions."""
