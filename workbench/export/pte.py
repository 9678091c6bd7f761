"""A PyTorch module as an ExecuTorch program. `lower` is public under this path."""

from workbench.lowering.program import PASSES, lower

__all__ = ["PASSES", "lower"]
