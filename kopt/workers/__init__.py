"""Runs jobs in processes that can be replaced, here or on a Ray cluster, and lets them take turns on a device."""
