"""The likelihood of a table under a model, with gaps and cluster effects integrated out."""
