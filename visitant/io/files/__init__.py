"""Locating, sizing and parsing CSV, JSON, xlsx and Parquet files."""
