"""From a graph to launches: it is partitioned and fused, gets its kernels, and gets a plan for its memory."""
