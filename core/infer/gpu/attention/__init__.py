"""Flash attention over pages, which are laid out as the portable kernel has them.

A tile is the queries of a few heads that share a KV head, for consecutive tokens of one sequence. Its context is cut
into splits, each a run of blocks of keys, and a workgroup takes one split of one tile. A last launch joins the splits.

    plan      which launches a site gets
    work      deals a step's tiles and splits out to workgroups
    tile      what a workgroup reads and writes, whatever its kernel
    prepare   norms and rotates the new queries and keys, and appends to the cache
    decode    the kernel for a tile of one token
    tiled     the kernel for many tokens, without matrix units
    matrix    the kernel for many tokens, on cooperative matrices
    join      merges the splits' results
"""
