"""The lazy result, and how array libraries plug in."""
