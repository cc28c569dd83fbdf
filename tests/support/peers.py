"""Peers that work on a transport's bytes, from the shared suite."""

from stepwire.testing._peers import FRAME, RawPeer, Relay, frame, sleep_on

__all__ = ["FRAME", "RawPeer", "Relay", "frame", "sleep_on"]
