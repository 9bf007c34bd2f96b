"""Private names of torch that a model needs even when no bundle is in use. Importing these patches nothing."""
