"""Groups of ranks, and meshes of them."""
