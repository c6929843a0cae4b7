"""What a user holds after a fit. This layer formats, and computes no statistics."""
