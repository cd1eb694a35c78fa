"""The `partitioner` command. Each command imports what it needs, so that none pays for another."""
