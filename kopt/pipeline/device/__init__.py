"""The jobs that a pipeline sends to where the device is, and the code that carries them out."""
