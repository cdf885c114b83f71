"""The routes of `tree_attention`."""
