"""Everything that relies on private parts of PyTorch, or on another library's habits."""
