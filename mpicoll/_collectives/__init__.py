"""The public collectives.

Each has a public function, which makes its arguments hashable and calls `launch`, and a
`describe_*` function, which checks them against the input and returns the Pattern. The second
runs once for each distinct call.
"""
