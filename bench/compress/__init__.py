"""`softleap.compress` beside dense runtimes, and beside other ways to a faster network."""
