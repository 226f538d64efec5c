"""Entry points that combine the readers, the engines and the posterior."""
