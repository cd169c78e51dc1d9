"""What the extension needs to know of a tensor, and that only private attributes tell."""

from operator import attrgetter, methodcaller

version_of = attrgetter("_version")
address_of = attrgetter("_cdata")
"""The address of its TensorImpl, whose memory the extension prefetches."""
is_zero_tensor = methodcaller("_is_zerotensor")
