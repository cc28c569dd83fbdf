# These need the guest's devices. test_guest.py runs them there.
collect_ignore = ["guest"]
