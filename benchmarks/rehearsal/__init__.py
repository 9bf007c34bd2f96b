"""What can be learnt about a GPU build without a GPU."""
