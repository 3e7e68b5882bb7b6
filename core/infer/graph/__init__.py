"""From a forward to a program: build, cut, fuse, pick kernels, plan buffers, record."""
