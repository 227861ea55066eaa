"""One module per sampler. A sampler draws steps by a rule, and then reads the data at them."""
