"""The options, validated once, and the equations that they ask for."""
