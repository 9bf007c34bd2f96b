"""The report as one HTML page, with a file for each of its longer sections."""
