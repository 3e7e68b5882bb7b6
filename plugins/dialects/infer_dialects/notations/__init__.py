"""Readers of the notations that several dialects share."""
