"""Planning and building, from a model to a bundle."""
