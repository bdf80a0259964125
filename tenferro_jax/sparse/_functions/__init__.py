"""Functions that are built on the contraction and the split, or stand beside them."""
