"""Datasets in COCO format, and the scores of detections on them."""
