"""The way from a public function to a running operation, which all collectives share."""
