"""Saying what the ranks did, and what they wait for: reports, history and timeline."""
