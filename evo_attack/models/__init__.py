"""From a spec to a model that takes plain pixels."""
