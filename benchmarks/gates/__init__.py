"""Measures the gates themselves: what they let through, and what they reject though it is right."""
