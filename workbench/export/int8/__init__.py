"""int8 within a budget of AP: the search for float layers, and the quantisers for ONNX files."""
