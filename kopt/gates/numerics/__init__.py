"""The draws, the float64 reference and the measures of error that gates 2 and 3 share."""
