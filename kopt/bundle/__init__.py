"""The .kopt file: its schema, its archive and the rules for opening one. Imports no torch."""
