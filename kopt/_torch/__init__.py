"""Every use of a private API of torch, so that a new torch version is checked in one place."""
