"""A model as users load and call it."""
