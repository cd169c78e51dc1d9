"""Properties of a tensor that only private attributes give."""

from operator import attrgetter, methodcaller

version_of = attrgetter("_version")
address_of = attrgetter("_cdata")
"""The address of a tensor's TensorImpl, or of a storage's StorageImpl."""
lazy_clone = methodcaller("_lazy_clone")
use_count_of = methodcaller("_use_count")
is_zero_tensor = methodcaller("_is_zerotensor")
base_of = attrgetter("_base")
# Unlike the public methods, these two also take a sparse tensor that is not coalesced.
coo_indices, coo_values = methodcaller("_indices"), methodcaller("_values")
