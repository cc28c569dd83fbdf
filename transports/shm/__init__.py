"""shm://NAME, for processes of one user on one machine."""
