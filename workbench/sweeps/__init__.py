"""From settings to records. Whatever can be refused is refused before any long work."""
