"""Reads and checks the files that a user gives to a command."""
