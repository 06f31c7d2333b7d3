"""From the arguments of a call to requests, and from those to its results."""
