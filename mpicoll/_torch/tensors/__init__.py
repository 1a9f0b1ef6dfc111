"""Eager calls on PyTorch's tensors, and their gradients. Nothing here imports Dynamo."""
