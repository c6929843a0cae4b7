"""The options, validated once, and the roles and rows that they ask for."""
