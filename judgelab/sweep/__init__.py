"""One driver for every sweep: keys, the store, shipped tables, progress and Ray."""
