"""The equations that the options ask for, with every default filled in."""
