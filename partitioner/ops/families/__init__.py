"""One file per family of operators. Each ends with `OPS`, its entries."""
