"""Signal processing: arrays in, arrays out, with time on the last axis."""
