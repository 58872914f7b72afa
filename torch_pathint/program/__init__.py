"""A user's function as a recorded graph, and what that graph proves. It knows no `Problem`."""
