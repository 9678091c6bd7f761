"""From settings to rows. Whatever can be refused is refused here, before any long work."""
