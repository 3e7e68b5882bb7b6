"""Tools that look inside a forward: its values, its kernels and its time."""
