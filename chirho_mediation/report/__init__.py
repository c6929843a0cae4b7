"""What a user holds after a fit. This layer formats and summarises draws, and fits nothing."""
