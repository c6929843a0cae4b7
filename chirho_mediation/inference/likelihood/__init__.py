"""A table's likelihood, with cluster effects, latent variables and a module's gaps integrated out."""
