"""SGLang with its defaults left on. SGLang imports this package in every process, for the plugin, so it stays light.

`plugin` is SGLang's entry point. It has `install` put the hook, in `inside/`, into each scheduler's process.
`layout` says which releases are understood, and `describe` gives the loaded engine, for the manifest.
"""
