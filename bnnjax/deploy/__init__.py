"""From a trained model to a deployed one. The public names are exported by `bnnjax` itself."""
