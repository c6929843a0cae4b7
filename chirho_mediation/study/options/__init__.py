"""The options that users give, and all that reads them."""
