from graphcomp.custom_ops._fusion.kernels import tiles


def any_tiles(operands, config, pick):
    """The tiles that this layer gets, or with `pick` above 0, those of another layer with as many rows."""
    shape = tiles.Shape.of(operands, config)
    others = [each for by_depth in tiles._table_for(shape).values() for each in by_depth.values()]
    choices = list(dict.fromkeys([tiles.choose(shape), *(tiles._fitted(each, shape) for each in others)]))
    if small := tiles._for_small_layer(shape):
        kinds = [small._replace(block_k=32, split_k=split_k) for split_k in (1, 4)]
        choices = [*choices, *[small, *kinds] * 2]
    return choices[pick % len(choices)]
