"""What only a build needs."""
