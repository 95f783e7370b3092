"""Files -> examples -> windows -> packed rows, in NumPy. Imports no JAX."""
