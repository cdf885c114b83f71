"""The public functions: a file for each operation, with its keywords, outputs and gradients."""
