"""The report of a comparison. `render` puts it together in each format, from `tables`, `charts` and `screen`."""
