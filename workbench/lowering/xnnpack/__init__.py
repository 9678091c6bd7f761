"""Delegation to XNNPACK straight from the tuned graph, ahead of ExecuTorch's partitioner."""
