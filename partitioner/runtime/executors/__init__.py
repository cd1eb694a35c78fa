"""One file per kind of block. Its `schedule` adds the steps that run such a block."""
