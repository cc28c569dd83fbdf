"""The programs of the benchmark of messages. Each prints a round trip's and a message's seconds."""
