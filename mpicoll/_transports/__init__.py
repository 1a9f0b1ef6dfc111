"""How data travels. A transport turns a pattern into steps."""
