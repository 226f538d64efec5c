"""Saved fits: an explicit schema in one netCDF file, and migrations from earlier formats."""
