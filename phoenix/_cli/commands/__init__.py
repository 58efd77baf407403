"""The larger subcommands of `phoenix`. The small ones are in ../main.py."""
