"""The four gates, with the input draws and error measures that they share."""
