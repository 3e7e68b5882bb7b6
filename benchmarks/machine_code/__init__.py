"""Counts what a card would do, from real plans and the machine code that NVRTC compiles. It needs no card."""
