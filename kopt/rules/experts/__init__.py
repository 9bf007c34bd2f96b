"""A mixture of experts on a few tokens, as in decoding."""
