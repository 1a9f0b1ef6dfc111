"""Memory that is reused, because fresh pages are slow."""
