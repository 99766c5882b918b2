"""Local Gaussian approximations: Newton's method, Laplace, EP and the marginal likelihood."""
