"""The normal form of a problem: a mixture of latent Gaussian models."""
