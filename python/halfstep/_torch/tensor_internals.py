"""Properties of a tensor that only private attributes give."""

from operator import attrgetter, methodcaller

version_of = attrgetter("_version")
address_of = attrgetter("_cdata")
"""The address of a tensor's TensorImpl, whose memory the extension prefetches."""
is_zero_tensor = methodcaller("_is_zerotensor")
base_of = attrgetter("_base")
# Unlike the public methods, these two also take a sparse tensor that is not coalesced.
coo_indices, coo_values = methodcaller("_indices"), methodcaller("_values")
