"""`score` and `time`: what a row is measured by."""
