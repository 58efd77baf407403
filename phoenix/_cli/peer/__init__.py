"""What runs in the processes that a launcher starts: peers, and the ranks of a resumable job."""
