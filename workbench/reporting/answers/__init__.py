"""The report's answers, one file for each of the reader's questions. Each yields a section's parts, or none."""
