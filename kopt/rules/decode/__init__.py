"""Rules for decoding: one new token for each sequence, and a static KV cache."""
