"""The communicator core, which `Rank` and `phoenix.mpi` share, and its two drivers.

The core uses neither trio nor threads. It is `endpoint`, `matching`, `request`, `rendezvous`,
`spill_store` and `collectives`. A driver supplies the rest, which is how to send and how to wait:
`async_driver` does so for `Rank`, and `blocking` for `phoenix.mpi`.

docs/design/communicators.md follows one message through each driver.
"""
