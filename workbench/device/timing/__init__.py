"""Timing, in child processes: runtimes can abort, and their thread pools are process-wide."""
