"""What differs between the stores: addresses, signatures, listings, and where credentials are found."""
