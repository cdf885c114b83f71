"""What the trainers' drop-ins do to a transformers model."""
