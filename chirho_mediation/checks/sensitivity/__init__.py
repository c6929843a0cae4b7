"""How the effects change when an assumption does. One method a file."""
