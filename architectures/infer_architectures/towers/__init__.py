"""The vision towers of families that also have text-only models. Each is imported when the first image comes."""
