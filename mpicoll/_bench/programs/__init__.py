"""Whole programs, one to a file. `program` says what each provides, and `timing` runs them."""
