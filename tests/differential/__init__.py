"""`bq.sample` on random small problems, against quadrature of densities written in SciPy."""
