"""What the records say: intervals, comparisons, the recommendation and the profile."""
