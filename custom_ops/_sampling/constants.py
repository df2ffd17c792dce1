"""What the sampler's references and its kernels must agree on."""

# SplitMix64's increment and multipliers, as signed integers.
STEP = 0x9E3779B97F4A7C15 - 2**64
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64

NO_TOKEN = -1  # for a row of logits that is no distribution
