"""More mediators than the rows can carry, under a prior that few of them matter."""
