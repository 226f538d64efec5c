"""Top-k retrieval of the owners of latent-owner visits, in chunks of visits × customers."""
