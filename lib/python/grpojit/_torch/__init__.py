"""What any operation needs of PyTorch: memory, autograd, tracing and process groups."""
