"""All that the data choose: the equations, their terms, and the values that fill gaps."""
