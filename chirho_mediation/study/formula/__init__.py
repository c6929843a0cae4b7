"""Formula text to checked terms. Nothing in a formula is ever run as Python."""
