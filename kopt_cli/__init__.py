"""The `kopt` command: flags in, text or JSON out. The work is done in the `kopt` package."""
