"""Every use of torch's private parts. tests/python/_torch checks that torch still has them."""
