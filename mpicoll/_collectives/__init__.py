"""The public collectives. Each file holds a public function and its `Collective` record."""
