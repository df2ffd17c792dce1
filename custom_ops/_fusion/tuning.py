from graphcomp.custom_ops._fusion import tiles


def tiles_for(operands, form):
    return tiles.choose(tiles.Shape.of(operands, form))
