"""What a loaded model costs: its first answer, its overhead on each call, and its memory under traffic."""
