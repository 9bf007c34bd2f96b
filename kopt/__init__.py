"""kopt makes a PyTorch model faster than torch.compile does, and proves it."""
