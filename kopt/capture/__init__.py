"""From a model and its example calls to graphs and tensors."""
