"""What any part may need: errors, storage, child processes and the host."""
