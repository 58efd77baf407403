"""How peers enter and are put out of a job, and how a job answers the `phoenix` command."""
