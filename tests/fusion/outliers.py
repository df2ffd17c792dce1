import torch


def with_outliers(weight):
    """In bfloat16, and so that a lossless product is far off without its lists, which have 0 to 6 entries.

    Most weights become so small that the rest have no code.
    """
    counts = torch.arange(len(weight), device=weight.device)[:, None] % 7
    is_kept = torch.rand_like(weight.float()).argsort(1) < counts
    return torch.where(is_kept | (counts == 0), weight, weight * 2.0**-24).bfloat16()
