"""Byte streams between clients and servers, and the framing and handshake above them."""
