"""Where detectors come from: the catalogue, the model hub, checkpoints, modules and exported files."""
