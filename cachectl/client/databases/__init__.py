"""Learns which database connections a load used, and whether it saw rows that others cannot.

None of these libraries is a dependency. Each is used only if the application has imported it.
"""
