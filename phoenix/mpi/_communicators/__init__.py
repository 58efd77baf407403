"""MPI's communicators and requests: the methods that send, receive and run collectives."""
