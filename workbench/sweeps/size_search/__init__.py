"""`@auto`: a loop around the first steps of a sweep, which chooses the sizes whose rows go on to the last."""
