"""Labelled photos: layouts, archives, downloads, the sample, and classes."""
