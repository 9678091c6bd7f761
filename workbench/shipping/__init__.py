"""The folder for a device: writing it, its scripts and its check."""
