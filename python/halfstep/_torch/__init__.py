"""Uses of torch's private parts."""
