"""The blocking driver, which connects the communicator core to threads and to the transport.

It serves `phoenix.mpi`. A process is one rank, and never moves. `driver` sends and receives frames,
`transfers` moves large buffers, `progress` blocks the calling thread, `collective` runs one
collective, and `failures` keeps a failed collective from leaving other ranks waiting.

One lock guards the driver and its part of the core. A frame is acted on at once by the thread that
read it, which may be a blocked caller, trio's thread or the transport's progress thread. So
operations go on while the program computes, and a blocked caller needs no other thread's help.
"""
