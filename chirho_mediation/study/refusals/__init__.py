"""Tables and designs that would be mistaken for others, and are refused."""
