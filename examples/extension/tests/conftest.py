pytest_plugins = ["tenferro_jax.testing.plugin"]
