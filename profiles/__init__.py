"""The built-in profiles (`*.toml`) and model shapes (`shapes/*.json`)."""
