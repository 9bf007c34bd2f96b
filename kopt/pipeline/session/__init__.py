"""One run of a command: its workers, its work folder and its journal."""
