"""The DataLoaders, their iterators and their statistics."""
