"""Moves frames between peers. Start with `interface.py`, which says what every transport provides.

frame.py, flat_frame.py    what is carried, and its form as bytes
frame_queue.py             a queue of frames that spills to disk
framing.py                 chunks and lanes: frames to and from a byte stream
reliable_stream.py         acks, the retransmit buffer, and resuming on a new connection
handshake.py, tls.py       proving the job's token, and encryption
poller.py                  waiting for sockets
progress_thread.py         the thread that polls for a busy program
tcp/                       the transport itself, and making and keeping its connections
relay/                     connections to peers that cannot be dialled
client.py                  one blocking question to a job, for the `phoenix` command
"""
