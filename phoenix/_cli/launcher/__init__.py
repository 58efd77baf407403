"""The launcher, which starts peer processes, forwards their output and reports how they ended."""
