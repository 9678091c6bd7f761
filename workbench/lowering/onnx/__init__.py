"""An ONNX graph as a module to lower: `OnnxModule(plain_float(model, example), example)`."""
