"""`@auto`: a loop over `make`, `score` and `time`, which finds the sizes whose rows are worth having."""
