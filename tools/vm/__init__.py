"""A real node in a QEMU guest, joined to the local cluster's control plane, for `make test-node`."""
