"""The connected components of a graph, by tensor operations."""

import torch
from torch import Tensor


def components(size: int, first: Tensor, second: Tensor) -> Tensor:
    """For each of `size` nodes, the least node that the edges `(first, second)` join it to.

    Each round hooks the larger label of every edge under the smaller, jumps pointers until all
    lead to roots, and drops the edges that no longer join two trees.
    """
    labels = torch.arange(size, device=first.device)
    while len(first):
        labels.scatter_reduce_(0, first.maximum(second), first.minimum(second), "amin")
        while not torch.equal(above := labels.index_select(0, labels), labels):
            labels = above
        first, second = labels.index_select(0, first), labels.index_select(0, second)
        apart = (first != second).nonzero()[:, 0]
        first, second = first.index_select(0, apart), second.index_select(0, apart)
    return labels
