"""Numerical routines that know nothing of mediation. Each is written once, with its settings as arguments."""
