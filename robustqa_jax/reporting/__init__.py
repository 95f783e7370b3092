"""Tables, plots and HTML reports of run directories. Imports no JAX."""
