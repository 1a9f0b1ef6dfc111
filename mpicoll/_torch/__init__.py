"""All that concerns PyTorch. Importing this package, or its `private` and `gates`, imports none."""
