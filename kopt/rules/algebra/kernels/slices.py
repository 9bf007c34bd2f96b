"""Taking some positions of an axis that reshapes have merged with others."""


def sliced(x, dim, inner, size, start, count):
    """`count` positions from `start`, of an axis of `size` that lies in `dim` with `inner` elements to each step."""
    return x.unflatten(dim, (-1, size, inner)).narrow(dim + 1, start, count).flatten(dim, dim + 2)
