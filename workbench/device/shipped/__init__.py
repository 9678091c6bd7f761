"""What the scripts of a shipped folder do."""
