"""Float ONNX files: writing one from a PyTorch module, and working on its graph."""
