"""Small calls: `calls` lists them, `inputs` defines their names, and `loops` times them."""
