"""Running a candidate or a model under a gate: between guard bands, or from one saved state."""
