"""The `chirho-mediation` command."""
