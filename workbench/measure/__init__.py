"""Measuring, in child processes: both runtimes can abort, and their thread pools are process-wide."""
