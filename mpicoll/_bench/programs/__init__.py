"""Whole programs, one to a file. `program` says what each provides, and `timing` runs them.

`grid` holds what the programs on a 2-D mesh share.
"""
