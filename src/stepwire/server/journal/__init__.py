"""The journal that every change passes through, and recovery from what it kept."""
