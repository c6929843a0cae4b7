"""The ways to fit an analysis, and what each of them supports."""
