"""From a photo to a program's inputs, and from its outputs to detections."""
