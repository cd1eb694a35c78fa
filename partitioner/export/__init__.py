"""A bundle in the form that another serving stack takes."""
