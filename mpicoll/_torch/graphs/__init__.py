"""The collectives in the graphs of torch.compile and torch.export."""
