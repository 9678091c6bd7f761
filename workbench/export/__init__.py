"""From a PyTorch module to the file that a runtime reads."""
