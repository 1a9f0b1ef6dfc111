"""`python -m mpicoll bench`. `part` and `case` say what each provides, and `registry` lists all."""
