"""What a planner can recall of this build and of earlier ones."""
