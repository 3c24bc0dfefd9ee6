# These run only in the guest, where test_guest.py names them one by one.
collect_ignore = ["inside"]
