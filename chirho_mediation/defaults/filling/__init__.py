"""Multiple imputation by chained equations: filled copies of a table, each of which gets the complete-data analysis."""
