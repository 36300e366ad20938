"""Which files a run trains on and which it scores, and how it remembers that."""
