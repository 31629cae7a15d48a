"""Code shared by the log parsers. Each step processes an entire batch, as columns of spans."""
