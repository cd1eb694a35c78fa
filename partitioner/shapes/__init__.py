"""The range of every tensor's shape: proven from the inputs where possible, else sampled."""
