"""Read a program that has continuous latents, by running it with every latent at a chosen value."""
