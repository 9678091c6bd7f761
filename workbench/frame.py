"""The path by which notebooks import `find_row`."""

from workbench.analysis.frame import find_row

__all__ = ["find_row"]
