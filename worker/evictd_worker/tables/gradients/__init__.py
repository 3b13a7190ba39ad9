"""The way of a gradient: `backward` takes it from autograd and holds it until the pass ends, and `sums` sorts it by row
for the store's `update`. `sample_weights` makes the gradient of per-sample weights.
"""
