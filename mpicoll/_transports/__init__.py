"""How data travels. A transport turns a `pattern.Pattern` into a `schedule.Schedule`."""
