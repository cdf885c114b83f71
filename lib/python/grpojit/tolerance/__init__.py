"""`python -m grpojit.tolerance` shows what `gradient_tolerance` saves and costs on your model."""
