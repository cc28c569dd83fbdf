"""The client's side of saves and loads."""
