"""What several models share: reading tables, scaling the default priors, and Gaussian components."""
