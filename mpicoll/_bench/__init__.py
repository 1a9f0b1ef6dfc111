"""`python -m mpicoll bench`. `case` says what a case provides, and `registry` lists them all."""
