"""Attribution from tables of channel paths, which have no times."""
