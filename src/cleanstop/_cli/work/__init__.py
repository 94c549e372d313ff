"""What commands do beyond calling the library: dry runs, listing, piping and recording."""
