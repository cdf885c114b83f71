"""The public functions, with every keyword. tools/python_signatures.py writes the files here."""
