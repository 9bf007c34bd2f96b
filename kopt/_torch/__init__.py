"""Every use of a private API of torch, and Triton's interpreter, so that a new version is checked in one place."""
