"""Plumbing that only the desk needs. The rest is in `device/system`."""
