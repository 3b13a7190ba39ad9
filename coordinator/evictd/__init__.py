"""The coordinator: holds a training job to one memory budget."""
