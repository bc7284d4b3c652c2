"""A completion or chat request, from its body to its answer."""
