"""From requests to steps of a program, and from logits back to text."""
