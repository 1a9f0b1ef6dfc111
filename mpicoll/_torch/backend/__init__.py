"""The torch.distributed backend "mpicoll", which `mpicoll.torch` registers."""
