"""Follows running code line by line, reads its source, and says whose code it is.

- `tracer` is the one line tracer. Diagnosis and looking ahead both subscribe to it.
- `source` is the one reader of source files.
- `ownership` tells the user's code from that of libraries, of test tools and of this package.
- `threads` tells whether other threads run, since the tracer sees only its own.
"""
