"""How launchers find each other and a job: addresses, host files, the job file, Slurm and DNS."""
