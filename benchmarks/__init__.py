"""Time chirho_mediation beside its peers: ``python -m benchmarks [NAME ...]``."""
