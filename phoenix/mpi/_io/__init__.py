"""MPI-IO on a shared file system.

`file` has the methods of `MPI.File`, over the `FileState` of `open_file`. A `view` turns an access
into runs of the file's bytes, which `runs` reads and writes, or which `two_phase` first merges with
those of other ranks. Every call on the file system goes through `storage`.
"""
