"""Reading a file and typing the model's columns."""
