"""All that a device runs, with `processing` and `runtimes`. A shipment copies these three folders whole."""
