"""A PyTorch module as a tuned `.pte`. Usable alone, and importing this package does not import torch."""
