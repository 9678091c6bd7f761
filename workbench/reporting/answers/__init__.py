"""The report's answers, one file for each of the reader's questions. Each yields HTML, and nothing without data."""
