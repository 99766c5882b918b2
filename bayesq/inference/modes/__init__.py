"""Global search: all modes of the latent vector and of the hyperparameters."""
