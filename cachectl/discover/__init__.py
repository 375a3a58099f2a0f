"""Finds which keys cache which rows, by comparing a few values with the rows of their ids."""
