"""A package, so that its helpers can be imported even where a dependency installs a `tests`."""
