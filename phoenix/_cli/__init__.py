"""The commands `phoenix-run` and `phoenix`.

A launcher is one `phoenix-run` process. It starts peer processes and supervises them, but is not
itself a member of the job. Several launchers can contribute peers to one job. The peers that start
a job are its founders, and those that come later are joiners.

Each of these imports only from those listed after it:

    main.py        the `phoenix` command
    commands/      its larger subcommands, such as `bench`, `rehearse` and `top`
    run.py         the `phoenix-run` command
    peer/          the entry points of the peers and ranks that a launcher starts
    remote/        peers on other hosts, over ssh
    launcher/      starting peers, supervising them, and choosing the exit status
    options.py     the launcher's settings, parsed as flag_definitions.py says
    running_job.py reaching a running job from outside
    bootstrap/     finding a job: addresses, host files, the job file, Slurm and DNS
    job_client.py  single requests to one peer
    signals.py     the signals that launchers and peers handle

A launcher must start quickly, so it imports neither trio nor NumPy. Modules that only some flags
need are imported inside the functions that use them.
"""
