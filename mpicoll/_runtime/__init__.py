"""Outstanding operations: starting them, waiting, background progress, start-up and exit."""
