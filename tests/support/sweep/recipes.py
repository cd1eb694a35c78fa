"""For each operator, operands whose shapes fit each other. See `Draw` for the rest."""

RECIPES = {}


def recipe(ops):
    def register(function):
        RECIPES.update(dict.fromkeys(ops.split(), function))
        return function

    return register
