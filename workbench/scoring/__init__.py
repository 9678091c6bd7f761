"""How good detections are: AP, its intervals, thresholds, and predictions files."""
