"""The conjugate posterior with its marginal likelihood and leave-one-out densities."""
