"""Lets the ranks of a job agree on when to stop, and on their result.

A measurement sees the other ranks only through a `link.Link`, of which `peers.Peers` is the real
one. That is the only module here whose import needs torch.
"""
