"""The report to submit: one page, with its figures and tables as files."""
