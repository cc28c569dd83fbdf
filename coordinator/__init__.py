"""Applies each training step exactly once, in order, for servers that bring their own transport."""

from stepwire.coordinator._coordinator import Coordinator

__all__ = ["Coordinator"]
