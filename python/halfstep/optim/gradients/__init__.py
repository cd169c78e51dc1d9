"""Makes `p.grad` act as the unscaled, summed and averaged gradient, wherever that is kept."""
