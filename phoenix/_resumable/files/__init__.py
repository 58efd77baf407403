"""Makes a resumable rank's files and stdin come out as in an undisturbed run.

`rank_files.py` is the interface, and docs/design/resumable-files.md explains the design. These
modules are imported before the program's libraries, so they use only the standard library.
"""
